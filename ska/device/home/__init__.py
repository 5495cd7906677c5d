"""A device's private directory."""
