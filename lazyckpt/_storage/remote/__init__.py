"""Files on a server: the clouds, the Hub, the web and any fsspec filesystem."""
