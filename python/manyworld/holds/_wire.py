"""Keys, and the notes that a consumer and a producer exchange.

Each consumer has a world of two with each producer. Notes are JSON in the metadata of messages with
the tag `NOTES`. An `Ask` gets the blocks, with its number as their tag, or a `Refusal`.
"""

from __future__ import annotations

import json
import re
import secrets
from dataclasses import dataclass, fields

from ..errors import (
    Error,
    InvalidArgumentError,
    MismatchError,
    QueueFullError,
    ResourceExhaustedError,
    TimeoutError,
    TooLargeError,
    UnavailableError,
)

#: Part of every layout, so that releases whose notes differ refuse each other.
VERSION = "1"
WORLD_PREFIX = "holds/"
NOTES = 0


class NotHeldError(Error, LookupError):
    """The producer holds nothing under the key: it is unknown, or its hold was released."""


# Set outside the class, which would list it among the codes that the C++ library reports.
NotHeldError.code = "not_held"

_REFUSALS = {
    kind.code: kind
    for kind in (
        InvalidArgumentError,
        MismatchError,
        NotHeldError,
        QueueFullError,
        ResourceExhaustedError,
        TimeoutError,
        TooLargeError,
    )
}


def new_key() -> str:
    """128 random bits, so it cannot be guessed and matches no key of another run."""
    return secrets.token_hex(16)


def is_key(value: object) -> bool:
    """Whether it has the form of what `new_key` returns."""
    return isinstance(value, str) and re.fullmatch("[0-9a-f]{32}", value) is not None


def check_key(value: object) -> None:
    if not is_key(value):
        raise InvalidArgumentError(f"{value!r:.80} is not a key; use Hold.key or new_key()")


def check_label(value: object) -> None:
    if not isinstance(value, str):
        raise TypeError(f"label must be a str, not {type(value).__name__}")
    if len(value) > 1024:
        raise InvalidArgumentError("label has more than 1,024 characters; give a hash of it")


@dataclass(frozen=True)
class Ask:
    """For `count` of a hold's blocks, from position `start` on."""

    number: int
    key: str
    start: int
    count: int
    label: str
    layout: dict[str, str]


@dataclass(frozen=True)
class Decline:
    key: str


@dataclass(frozen=True)
class Refusal:
    """Of the ask with that number."""

    number: int
    code: str
    cause: str

    def error(self, producer: str) -> Error:
        kind = _REFUSALS.get(self.code, UnavailableError)
        return kind(f"the producer at {producer} refused the pull: {self.cause}")


Note = Ask | Decline | Refusal
_NOTES: dict[str, type[Note]] = {"Ask": Ask, "Decline": Decline, "Refusal": Refusal}


def encode(note: Note) -> str:
    return json.dumps([type(note).__name__, vars(note)])


def decode(metadata: bytes) -> Note | None:
    """None if it is not a note."""
    try:
        name, values = json.loads(metadata)
        note = _NOTES[name](**values)
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    for field in fields(note):
        if type(values[field.name]).__name__ != str(field.type).partition("[")[0]:
            return None
    return None if isinstance(note, Ask) and not NOTES < note.number < 2**63 else note
