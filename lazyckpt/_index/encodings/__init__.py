"""Tensors whose values are computed from other records, or assembled from them."""
