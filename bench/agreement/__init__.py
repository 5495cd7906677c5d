"""The experiments of the SKA paper, run on the code that users run."""
