"""A model's folder: the files of its weights, its config and its companion files."""
