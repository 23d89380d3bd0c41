"""Sources give bytes by range, and know nothing of tensors."""
