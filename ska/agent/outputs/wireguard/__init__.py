"""Fresh preshared keys for WireGuard peers, as docs/specification/refresh.md specifies."""
