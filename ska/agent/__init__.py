"""The agent: session keys for ETSI 014 and SKIP consumers, and for WireGuard."""
