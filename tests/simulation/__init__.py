"""A seeded simulation of a small fleet under mixed faults. See docs/measuring/simulation.md."""
