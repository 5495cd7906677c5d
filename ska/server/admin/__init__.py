"""The operator's side of the key server."""
