"""One module for each way to store quantized weights. `table.py` lists them."""
