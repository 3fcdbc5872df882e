"""Tells all ranks of a group that one was refused for its token, so that all fail at once."""

from __future__ import annotations

import contextlib
import time
from typing import Any

from torch.distributed import DistBackendError, DistError

_CHECK_SECONDS = 0.25
#: How long rank 0 keeps its port and its store open, for the ranks that have not heard yet.
_LINGER_SECONDS = 3.0
_MAX_REASON_BYTES = 2000


class RefusalNotice:
    """For one rank's attempt to form a group. Make it before joining.

    To rank 0 a refused rank looks like any stranger, and strangers must not end its world. So that
    rank reports through torch's store. Only the error's text goes there, never a token.

    A store can outlive a failed attempt. So rank 0 numbers its attempts, and a rank heeds each
    attempt's notice only once.
    """

    def __init__(self, store: Any, key: str, rank: int, size: int) -> None:
        self._store, self._key, self._rank, self._size = store, key, rank, size
        self._next_check = time.monotonic() + _CHECK_SECONDS
        if rank == 0:
            with contextlib.suppress(DistError):
                store.add(key, 1)

    def post(self, reason: str) -> None:
        with contextlib.suppress(DistError):
            attempt = self._attempt()
            self._store.set(f"{attempt}/reason", f"rank {self._rank} could not join: {reason}")
            self._store.add(attempt, 1)
            self._acknowledge(attempt)

    def check(self) -> None:
        """Raises if another rank has been refused."""
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _CHECK_SECONDS
        reason = b""
        with contextlib.suppress(DistError):
            attempt = self._attempt()
            if self._store.add(attempt, 0):
                # Read first, since rank 0 takes the store away once all have acknowledged.
                reason = self._store.get(f"{attempt}/reason")
                if not self._acknowledge(attempt):
                    return
                if self._rank == 0:
                    self._linger(attempt)
        if reason:
            text = reason[:_MAX_REASON_BYTES].decode(errors="replace")
            raise DistBackendError("".join(c if c.isprintable() else "?" for c in text))

    def _attempt(self) -> str:
        return f"{self._key}/{self._store.add(self._key, 0)}"

    def _acknowledge(self, attempt: str) -> bool:
        """False if this rank has done so before."""
        if self._store.add(f"{attempt}/told/{self._rank}", 1) != 1:
            return False
        self._store.add(f"{attempt}/told", 1)
        return True

    def _linger(self, attempt: str) -> None:
        deadline = time.monotonic() + _LINGER_SECONDS
        while self._store.add(f"{attempt}/told", 0) < self._size and time.monotonic() < deadline:
            time.sleep(_CHECK_SECONDS / 5)
