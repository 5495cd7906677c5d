"""`bench traffic`: what SKA sends to its key server, and when that pays for itself."""
