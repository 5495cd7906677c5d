"""`ska serve`: the processes and listeners that carry requests to the service."""
