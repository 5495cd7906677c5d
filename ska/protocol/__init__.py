"""The protocol of docs/specification/protocol.md: bytes in, bytes out, with no I/O and no clock.

Callers pass in the time and a source of randomness. Every state is immutable, so a
rejected message changes nothing.
"""
