"""Fresh preshared keys for WireGuard peers, as docs/wireguard.md specifies."""
