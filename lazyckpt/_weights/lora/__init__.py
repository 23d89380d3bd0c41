"""PEFT's low-rank adapters, merged into the weights that they adapt."""
