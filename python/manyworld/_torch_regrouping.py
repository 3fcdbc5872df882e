"""Tells the other ranks of a group that this one waits in `regroup`, so that their messages fail.

A rank sends each peer one empty message before it regroups, and one after. No receive is posted for
them, since that would take the reports of losses from the program. A wait that lasts counts them.
"""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator

from ._core import Peer, World
from ._types import Seconds
from .errors import Error

_BEGAN_TAG = 2**64 - 1
_ENDED_TAG = 2**64 - 2
#: Marks the end of what `discard_messages` drops.
DISCARD_TAG = 2**64 - 3
#: Carries the address of a subgroup's host.
ADDRESS_TAG = 2**64 - 4
#: How long a blocked send or receive can take to notice.
CHECK_SECONDS = 0.1


class Regrouping:
    """One per group."""

    def __init__(self, world: World) -> None:
        #: This rank has made a collective, or has regrouped.
        self.had_epoch = False
        self._world = world
        self._lock = threading.Lock()
        #: By rank: the session, and how many more regroups it has begun than ended.
        self._open: dict[int, tuple[Peer, int]] = {}
        self._last_count = 0.0

    def regroup(self, timeout: Seconds) -> None:
        with self.announced():
            self._world.regroup(timeout=timeout).wait()
            self.had_epoch = True

    @contextlib.contextmanager
    def announced(self) -> Iterator[None]:
        """For a wait that needs every rank to break off what it is doing."""
        peers = self._peers()
        self._tell(peers, _BEGAN_TAG)
        try:
            yield
        finally:
            self._tell(peers, _ENDED_TAG)
            self._count()

    def waiting_rank(self) -> int | None:
        """A rank that waits in `regroup` for this one."""
        if time.monotonic() - self._last_count > CHECK_SECONDS / 2:
            self._count()
        rank = next((rank for rank, (_, count) in self._open.items() if count > 0), None)
        if rank is not None and self.had_epoch and not self._world.status().collectives_reason:
            return None  # The regroup is over, and that rank is about to say so.
        return rank

    def overhear(self, rank: int, tag: int) -> None:
        """For a receive of any tag, which can take one of these messages."""
        news = (tag == _BEGAN_TAG) - (tag == _ENDED_TAG)
        if news and (peer := self._world.peer(rank)) is not None:
            with self._lock:
                self._open = {**self._open, rank: self._plus(peer, news)}

    def _peers(self) -> list[Peer]:
        world = self._world
        peers = (world.peer(rank) for rank in range(world.size) if rank != world.rank)
        return [peer for peer in peers if peer is not None]

    def _tell(self, peers: list[Peer], tag: int) -> None:
        for peer in peers:
            with contextlib.suppress(Error):
                peer.send([], tag=tag).detach()

    def _count(self) -> None:
        with self._lock:
            self._open = {
                peer.rank: self._plus(peer, peer.discard(_BEGAN_TAG) - peer.discard(_ENDED_TAG))
                for peer in self._peers()
            }
            self._last_count = time.monotonic()

    def _plus(self, peer: Peer, news: int) -> tuple[Peer, int]:
        known, count = self._open.get(peer.rank, (peer, 0))
        return peer, news + (count if known == peer else 0)
