"""Describing a checkpoint to a person, from its index alone."""
