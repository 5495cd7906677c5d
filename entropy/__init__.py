"""Entropy estimators and tests of randomness."""
