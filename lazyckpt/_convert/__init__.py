"""`convert`: choosing and transforming what a checkpoint or a model's folder holds, and saving the result."""
