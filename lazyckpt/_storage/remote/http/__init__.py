"""Files on a web server, and the connections that every HTTP backend shares."""
