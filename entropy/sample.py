"""Data to be scored, and the error for data that cannot be."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

if TYPE_CHECKING:
    from entropy.structure import Structure

FORMATS = ("raw", "bits", "hex", "base64", "pem", "json")
MAX_INPUT_BYTES = 256 << 20


class InputError(ValueError):
    """Input that cannot be read, or that could be read in more than one way.

    The message gives the cause and the remedy, and never quotes the input.
    """


@dataclass(frozen=True)
class Sample:
    """Decoded bytes, with where the keys in them start and end."""

    data: bytes = field(repr=False)
    format: str = "raw"
    # The size of every key, or of each in turn. None if the data is not divided into keys.
    key_sizes: int | Sequence[int] | None = field(default=None, repr=False)
    # What the tests should see instead, if the keys have a known structure.
    uniform_part: "Sample | None" = None
    notes: tuple[str, ...] = ()

    @classmethod
    def of_keys(
        cls, keys: Sequence[bytes], format: str = "raw", structure: "Structure | None" = None
    ) -> Self:
        sizes = [len(key) for key in keys]
        data, key_sizes = b"".join(keys), sizes[0] if len(set(sizes)) == 1 else sizes
        if structure is None:
            return cls(data, format, key_sizes)
        uniform = cls.of_keys([structure.extract(key) for key in keys])
        note = f"These keys have a known structure, so the tests see {structure.note}."
        return cls(data, format, key_sizes, uniform, (note,))
