"""Nested structures: what a container and a tensor are, and how to name, copy and compare them."""
