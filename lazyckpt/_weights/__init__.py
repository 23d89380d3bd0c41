"""The weights that files mean, where they store something else: quantization undone, and adapters merged."""
