"""`bench fleet`: many real devices, kept in step by real key servers."""
