"""The formats of torch and of the trainers that are built on it."""
