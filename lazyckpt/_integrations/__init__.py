"""Stand-ins for the loading functions of other libraries."""
