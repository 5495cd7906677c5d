"""Installing keys where they are used."""
