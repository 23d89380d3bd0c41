"""Formats turn a source into an index. They read headers, and know nothing of mmap, S3 or torch."""
