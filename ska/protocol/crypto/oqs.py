"""The KEMs of liboqs, in the shape of `kem.Kem`."""

from difflib import get_close_matches
from typing import Any

from ska import liboqs
from ska.errors import ConfigError, Malformed, SkaError
from ska.protocol.crypto.kem import BUILT_IN, Decapsulate, Kem
from ska.protocol.crypto.secret import Random, Secret
from ska.protocol.encoding import sized


def names() -> list[str]:
    """The KEMs that the installed liboqs adds to the built-in ones. Raises if there is none."""
    enabled = liboqs.load().get_enabled_kem_mechanisms()
    return [name for name in enabled if name not in BUILT_IN and _OqsKem(name).reusable]


def find(name: str) -> Kem:
    try:
        enabled = liboqs.load().get_enabled_kem_mechanisms()
    except SkaError as error:
        built_in = ", ".join(BUILT_IN)
        raise ConfigError(f"the KEM {name} is not built in ({built_in}), and {error}") from None
    if name not in enabled:
        close = get_close_matches(name, [*BUILT_IN, *names()], n=1)
        hint = f"did you mean {close[0]}? " if close else ""
        raise ConfigError(
            f"the installed liboqs has no KEM {name}; {hint}`ska schemes` lists those available"
        )
    found = _OqsKem(name)
    if not found.reusable:
        raise ConfigError(
            f"{name} is not IND-CCA, so its keys cannot be reused; choose another KEM"
        )
    return found


class _OqsKem:
    """Lengths are checked here because liboqs-python pads a short input with zeros."""

    def __init__(self, name: str) -> None:
        self.name = name
        with self._native() as native:
            details = native.details
        self.public_bytes: int = details["length_public_key"]
        self.ciphertext_bytes: int = details["length_ciphertext"]
        self._private_bytes: int = details["length_secret_key"]
        # BIKE is built like an IND-CCA KEM, but liboqs withholds the label.
        # See docs/reference/schemes.md.
        self.reusable: bool = details["is_ind_cca"] or name.startswith("BIKE-")

    def _native(self, private: bytes | None = None) -> Any:
        """One object for each operation: threads share nothing, and leaving it wipes the key."""
        return liboqs.load().KeyEncapsulation(self.name, private)

    def generate(self, random: Random) -> tuple[Secret, bytes]:
        """Most of these KEMs take no seed, so liboqs draws from the system's generator."""
        with self._native() as native:
            public = native.generate_keypair()
            return Secret(native.export_secret_key()), public

    def encapsulate(self, public: bytes) -> tuple[Secret, bytes]:
        with self._native() as native:
            try:
                ciphertext, secret = native.encap_secret(sized(public, self.public_bytes))
            except RuntimeError:
                raise Malformed from None
        return Secret(secret), ciphertext

    def load(self, private: Secret) -> Decapsulate:
        if len(private) != self._private_bytes:
            raise ConfigError(
                f"a stored {self.name} key does not fit the installed liboqs; "
                "go back to the version of liboqs that made it"
            )

        def decapsulate(ciphertext: bytes) -> Secret:
            with self._native(private.reveal()) as native:
                try:
                    return Secret(native.decap_secret(sized(ciphertext, self.ciphertext_bytes)))
                except RuntimeError:
                    raise Malformed from None

        return decapsulate
