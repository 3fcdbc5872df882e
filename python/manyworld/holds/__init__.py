"""A producer holds blocks under a key, and a consumer pulls them. See docs/holds.md."""

from ._consumer import Consumer, Pull
from ._producer import Hold, Producer, Release
from ._wire import NotHeldError, is_key, new_key

__all__ = [
    "Consumer",
    "Hold",
    "NotHeldError",
    "Producer",
    "Pull",
    "Release",
    "is_key",
    "new_key",
]
