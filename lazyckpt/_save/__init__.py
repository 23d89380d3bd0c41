"""Writers stream tensors into files that the usual readers open."""
