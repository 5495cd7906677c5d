"""Quantum-safe symmetric key agreement."""

__version__ = "0.1.0"
