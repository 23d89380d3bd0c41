"""The places that files are written to. Each makes a file appear whole or not at all, or says that it cannot."""
