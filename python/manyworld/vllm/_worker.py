"""A worker's half: carries out each plan with a producer and a consumer, and reports what ended."""

from __future__ import annotations

import contextlib
import logging
from collections import deque
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

from .._types import WorldOptions
from ..errors import CancelledError, Error, UnavailableError
from ..holds import Consumer, Hold, Producer, Pull
from ._scheduler import Plan, PlannedPull, Source
from ._settings import Settings


class Report(NamedTuple):
    """Request ids. Each is reported once, and a failed pull has also ended."""

    released: set[str]
    pulls_ended: set[str]
    pulls_failed: set[str]


def pools_of(caches: Iterable[Any], block_count: int) -> list[Any]:
    """Views of the layers' tensors, with the scheduler's blocks first and the rest as in memory."""
    pools = {}
    for cache in caches:
        if not hasattr(cache, "unflatten") or cache.shape[0] % block_count:
            raise UnavailableError(
                f"ManyworldConnector does not support a KV cache that is not {block_count} blocks "
                f"of one tensor for each layer: {getattr(cache, 'shape', type(cache).__name__)}"
            )
        # A kernel may see each of the scheduler's blocks as several.
        pool = cache.unflatten(0, (block_count, -1))
        inner = sorted(range(1, pool.dim()), key=pool.stride, reverse=True)
        # Layers that share a cache count once.
        pools[cache.data_ptr()] = pool.permute(0, *inner).squeeze(tuple(range(1, pool.dim())))
    return list(pools.values())


class WorkerHalf:
    """No call but `close` waits for a peer."""

    def __init__(
        self,
        settings: Settings,
        rank: int,
        pools: list[Any],
        layout: Mapping[str, object],
        log: logging.Logger,
    ) -> None:
        self._settings, self._rank, self._log = settings, rank, log
        self._pulls: dict[str, tuple[Source, Pull]] = {}
        # Other threads append request ids to these two.
        self._released: deque[str] = deque()
        self._pulls_ended: deque[str] = deque()
        self._refused: set[str] = set()
        device = str(pools[0].device)
        options: WorldOptions = {
            **settings.world_options,
            "device": None if device == "cpu" else device,
        }
        shared: dict[str, Any] = {
            "layout": {**layout, "rank": rank},
            "token_file": settings.token_file,
            "logger": log,
            **options,
        }
        self.producer: Producer | None = None
        self.consumer: Consumer | None = None
        if settings.addresses:
            address = settings.addresses[rank]
            self.producer = Producer(pools, address, lease=settings.lease, **shared)
        if settings.producers:
            del shared["listen_address"]
            self.consumer = Consumer(pools, **shared)

    def start_holds(self, plan: Plan) -> None:
        if self.producer is None:
            return
        for key in plan.promises:
            self.producer.promise(key)
        for planned in plan.holds:
            hold = self.producer.hold(planned.blocks, key=planned.key, label=planned.label)
            hold.add_done_callback(partial(self._on_released, planned.request_id))
        for key in plan.withdrawals:
            self.producer.withdraw(key)

    def start_pulls(self, plan: Plan) -> None:
        if self.consumer is None:
            return
        for planned in plan.pulls:
            self._start_pull(self.consumer, planned)
        for request_id in plan.cancels:
            if request_id in self._pulls:
                self._pulls[request_id][1].cancel()
        for source in plan.declines:
            self._decline(source)

    def report(self) -> Report:
        released = {self._released.popleft() for _ in range(len(self._released))}
        ended = {self._pulls_ended.popleft() for _ in range(len(self._pulls_ended))}
        failed, self._refused = self._refused, set()
        for request_id in ended:
            source, pull = self._pulls.pop(request_id)
            try:
                pull.wait()
            except CancelledError:
                failed.add(request_id)
            except Error as error:
                failed.add(request_id)
                self._give_up(request_id, source, error)
        return Report(released, ended | failed, failed)

    def close(self) -> None:
        for side in (self.consumer, self.producer):
            if side is not None:
                side.close()

    def _start_pull(self, consumer: Consumer, planned: PlannedPull) -> None:
        request_id, source = planned.request_id, planned.source
        try:
            pull = consumer.pull(
                self._settings.producers[source.producer][self._rank],
                source.key,
                planned.blocks,
                start=planned.start,
                label=planned.label,
                timeout=self._settings.pull_timeout,
            )
        except Error as error:
            self._refused.add(request_id)
            self._give_up(request_id, source, error)
            return
        self._pulls[request_id] = source, pull
        pull.add_done_callback(lambda _: self._pulls_ended.append(request_id))

    def _give_up(self, request_id: str, source: Source, error: Error) -> None:
        self._log.warning("request %r got no KV cache: %s: %s", request_id, error.code, error)
        self._decline(source)  # Nothing tries again, so the prefiller need not wait for the lease.

    def _decline(self, source: Source) -> None:
        assert self.consumer is not None
        with contextlib.suppress(Error):  # The lease then releases it.
            self.consumer.decline(self._settings.producers[source.producer][self._rank], source.key)

    def _on_released(self, request_id: str, hold: Hold) -> None:
        if hold.wait() == "expired":
            self._log.warning("no decoder pulled request %r within its lease", request_id)
        self._released.append(request_id)
