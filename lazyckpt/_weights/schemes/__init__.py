"""One module for each way to store quantized weights. `registry.py` lists those that a config names."""
