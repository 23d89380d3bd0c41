"""`lazyckpt.diffusers.from_pretrained`."""
