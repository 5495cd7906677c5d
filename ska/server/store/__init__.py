"""The server's records. All SQL is in this package."""
