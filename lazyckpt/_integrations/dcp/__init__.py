"""Loading through `torch.distributed.checkpoint`."""
