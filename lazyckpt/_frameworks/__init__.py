"""Frameworks say what memory a read goes into, and what object the caller gets."""
