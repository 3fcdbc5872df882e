"""Snapshots of a manager's worlds, peers, routes, queues and counters. Times are in seconds."""

from __future__ import annotations

from dataclasses import dataclass

from ._types import Backend, Route
from .errors import Error


@dataclass(frozen=True)
class RouteBytes:
    """Payload bytes, without headers."""

    sent: int
    received: int


@dataclass(frozen=True)
class Counters:
    """Totals over all sessions with one rank."""

    messages_sent: int
    messages_received: int
    sessions: int
    losses: int
    bytes: dict[Route, RouteBytes]
    sends_refused: int
    sends_lost: int


@dataclass(frozen=True)
class Histogram:
    """`buckets[i]` counts durations up to `bounds[i]`, and the last bucket those above them all."""

    bounds: list[float]
    buckets: list[int]
    sum: float


@dataclass(frozen=True)
class Latencies:
    """Over all sessions with one rank. `small_send` and `delivery` are sampled."""

    small_send: Histogram
    large_send: Histogram
    delivery: Histogram
    recovery: Histogram


@dataclass(frozen=True)
class PeerStatus:
    """One other rank. Each `reason` says why things are as they are."""

    rank: int
    connected: bool
    reason: str
    incarnation: int
    pid: int
    address: str
    link: Route
    route: Route
    route_reason: str
    pending_sends: int
    pending_receives: int
    queued_messages: int
    queued_bytes: int
    counters: Counters
    gpu_route: Route | None
    gpu_route_reason: str
    channels_connected: bool
    latencies: Latencies
    death_watched: bool
    #: Whether what `link`, `route` and `gpu_route` carry is encrypted.
    link_encrypted: bool
    route_encrypted: bool
    gpu_route_encrypted: bool


@dataclass(frozen=True)
class WorldStatus:
    """One world. `reason` says why it is not ready."""

    name: str
    rank: int
    size: int
    address: str
    backend: Backend
    timeout: float
    ready: bool
    reason: str
    closed: Error | None
    #: Names the last complete roster. Compare epochs only for equality.
    epoch: tuple[int, int] | None
    peers: list[PeerStatus]
    #: Why collectives fail or wait for `regroup`; empty if they work.
    collectives_reason: str


@dataclass(frozen=True)
class MemoryStatus:
    """What a manager holds against its `memory_limit`."""

    limit_bytes: int = 0
    #: Messages that no receive has asked for yet, and the room that is promised to senders.
    prefetch_bytes: int = 0
    #: Freed buffers that are kept for reuse.
    spare_bytes: int = 0


@dataclass(frozen=True)
class ManagerStatus:
    """The open worlds, by name, and the addresses listened on."""

    worlds: list[WorldStatus]
    listeners: list[str]
    #: Why the process cannot do its work, such as a pool's empty stage; empty if nothing says so.
    not_ready: str = ""
    memory: MemoryStatus = MemoryStatus()
