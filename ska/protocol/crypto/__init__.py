"""The primitives, each a thin layer over a library."""
