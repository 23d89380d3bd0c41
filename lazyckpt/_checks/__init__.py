"""Checking checkpoints against their checksums and against each other."""
