"""What a pool and a replica report about themselves, as in serving/status.hpp."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Distribution:
    """Counts whole numbers, such as microseconds, by their size."""

    #: `counts[i]` has the values above 2**(i-1) and up to 2**i. The last has all larger ones too.
    counts: list[int]
    sum: int


@dataclass(frozen=True)
class ReplicaStatus:
    """A replica as its leader sees it."""

    name: str
    stage: int
    pid: int
    #: The requests that it holds or that are on their way to it.
    load: int
    #: The requests that it has finished without an error, replayed steps included.
    served: int
    #: How many replicas of the next stage it is connected to.
    links: int
    draining: bool
    #: The requests for which its handler raised, or returned something that could not be sent.
    failed: int = 0
    #: It raised Unhealthy, or kept failing while others succeeded. It gets only probes until one
    #: succeeds.
    out: bool = False
    model: str = ""
    version: str = ""
    #: The conversations of this leader whose state it holds.
    conversations: int = 0


@dataclass(frozen=True)
class HandlerTotals:
    """Totals over all the replicas that one stage of a model has had."""

    served: int
    failed: int
    #: One value for each call of a handler. A generator counts once, with all its time.
    batch_size: Distribution
    handler_microseconds: Distribution


@dataclass(frozen=True)
class StageStatus:
    #: The replicas that take requests: those that are neither draining nor out.
    replicas: int
    replicas_lost: int
    handlers: HandlerTotals


@dataclass(frozen=True)
class ModelStatus:
    #: Requests for a model that no replica has ever had count under "(unknown)".
    name: str
    #: Why its requests cannot be served; empty if they can.
    not_ready: str
    queued: int
    in_flight: int
    #: The requests that have ended: under "ok", or under their error's `code`.
    requests: dict[str, int]
    retries: int
    #: How often a conversation's state has been rebuilt.
    replays: int
    #: From `submit` or `generate` until it first leaves the leader, and until its first output.
    queue_microseconds: Distribution
    first_output_microseconds: Distribution
    stages: list[StageStatus]


@dataclass(frozen=True)
class PoolStatus:
    replicas: list[ReplicaStatus]
    queued: int
    in_flight: int
    retries: int
    replicas_lost: int
    #: `ReplicaStatus.failed`, over all replicas that there have been.
    handler_failures: int = 0
    #: The requests that failed, and whose work was dropped or detached with the error unread.
    unread_errors: int = 0
    replays: int = 0
    #: The open conversations.
    conversations: int = 0
    #: Why the pool should get no new work; empty if it is ready.
    not_ready: str = ""
    models: list[ModelStatus] = field(default_factory=list)


@dataclass(frozen=True)
class ReplicaActivity:
    """A replica as it sees itself."""

    model: str
    version: str
    stage: int
    #: Why it takes no new requests; empty if it does.
    not_ready: str
    #: The leaders that it serves now.
    leaders: int
    #: The requests that wait here, and those that have begun.
    queued: int
    running: int
    conversations: int
    handlers: HandlerTotals
    #: From a request's arrival until its handler begins.
    queue_microseconds: Distribution
