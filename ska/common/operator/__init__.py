"""The operator's own side of each command, the same at the server's directory and from afar."""
