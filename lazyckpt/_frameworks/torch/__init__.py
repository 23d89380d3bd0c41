"""Results as torch tensors. These modules import torch, so they are imported on demand."""
