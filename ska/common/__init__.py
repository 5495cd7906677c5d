"""What device, server and agent share."""
