"""The disk cache of remote files."""
