"""`LazyTensor`, and reading many lazy tensors at once."""
