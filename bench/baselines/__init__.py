"""`bench peers`: SKA beside its baselines, in one run."""
