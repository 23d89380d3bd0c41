"""Low-rank adapters of PEFT, diffusers and kohya, merged into the weights that they adapt."""
