from ska.protocol.crypto.secret import Secret


def plain(value):
    """Return a value as the vectors hold it: bytes in hexadecimal, and fields by name."""
    if isinstance(value, Secret | bytes):
        return (value.reveal() if isinstance(value, Secret) else value).hex()
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {name: plain(each) for name, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value
