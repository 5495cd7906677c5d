"""What the status and the metrics call each kind of output, and a key of it that is in use."""

WORDS = {
    "wireguard": ("interface", "handshake"),
    "strongswan": ("connection", "handshake"),
    "file": ("file", "applied"),
}
