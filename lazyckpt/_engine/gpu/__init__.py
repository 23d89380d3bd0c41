"""Filling tensors that are on a torch device, through a few host buffers. These modules import torch."""
