"""Models, tokenizers and configurations of transformers, from any source."""
