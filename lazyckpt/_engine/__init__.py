"""The engine: from a selection of records to few, large, parallel reads."""
