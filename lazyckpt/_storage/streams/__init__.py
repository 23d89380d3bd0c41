"""Sources that are made of other sources: a range, a checked range, a decompressed stream."""
