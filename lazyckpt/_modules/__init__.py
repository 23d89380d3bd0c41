"""`Checkpoint.load_into`. These modules import torch, so they are themselves imported on demand."""
