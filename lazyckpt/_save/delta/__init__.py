"""Saving a checkpoint as a delta from another."""
