"""A save by all the ranks of a process group."""
