"""Answering devices: bytes in, bytes out, with no sockets."""
