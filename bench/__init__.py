"""Benchmarks of key agreement on emulated networks."""
