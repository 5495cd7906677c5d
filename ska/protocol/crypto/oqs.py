"""The KEMs of liboqs, in the shape of `kem.Kem`."""

from difflib import get_close_matches
from typing import Any

from ska import liboqs
from ska.errors import ConfigError, Malformed, OtherLiboqs, SkaError
from ska.protocol.crypto.kem import BUILT_IN, Decapsulate, Kem, check_size, why_unfit
from ska.protocol.crypto.secret import Random, Secret


def names() -> list[str]:
    """The KEMs that the installed liboqs adds for new schemes. Raises if there is none."""
    enabled = liboqs.load().get_enabled_kem_mechanisms()
    fit = (name for name in enabled if name not in BUILT_IN and not why_unfit(name))
    return [name for name in fit if _OqsKem(name).is_ind_cca]


def disagreement(name: str, found: int, expected: int) -> OtherLiboqs:
    known = ", and FrodoKEM changed in 0.16" if name.startswith("FrodoKEM-") else ""
    return OtherLiboqs(
        f"the other end's liboqs disagrees with this one on {name} ({found} bytes, not "
        f"{expected}): this is liboqs {liboqs.load().oqs_version()}{known}; "
        "install the same version of liboqs on the key server and its devices"
    )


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
            f"the installed liboqs {liboqs.load().oqs_version()} has no KEM {name}; "
            f"{hint}`ska schemes` lists those available, which differ between versions and builds"
        )
    found = _OqsKem(name)
    # Devices that have an unfit KEM go on working until they are replaced.
    if not (found.is_ind_cca or why_unfit(name)):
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
        self.is_ind_cca: bool = details["is_ind_cca"]

    def _native(self, private: bytes | None = None) -> Any:
        """One object for each operation: threads share nothing, and leaving it wipes the key."""
        return liboqs.load().KeyEncapsulation(self.name, private)

    def generate(self, random: Random) -> tuple[Secret, bytes]:
        """Most of these KEMs take no seed, so liboqs draws from the system's generator."""
        with self._native() as native:
            public = native.generate_keypair()
            return Secret(native.export_secret_key()), public

    def encapsulate(self, public: bytes) -> tuple[Secret, bytes]:
        check_size(self.name, public, self.public_bytes)
        with self._native() as native:
            try:
                ciphertext, secret = native.encap_secret(public)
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
            check_size(self.name, ciphertext, self.ciphertext_bytes)
            with self._native(private.reveal()) as native:
                try:
                    return Secret(native.decap_secret(ciphertext))
                except RuntimeError:
                    raise Malformed from None

        return decapsulate
