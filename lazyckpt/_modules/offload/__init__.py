"""`Checkpoint.offload`: a module that reads its weights as it runs. Start with `hooks.py`."""
