"""Files and folders on a mounted filesystem."""
