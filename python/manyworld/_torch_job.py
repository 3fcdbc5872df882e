"""Makes process groups: names their worlds, joins them, and waits until they can be used."""

from __future__ import annotations

import contextlib
import hashlib
import os
import socket
import time
from collections import Counter
from collections.abc import Callable, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist

from ._core import World
from ._manager import WorldManager
from ._torch_group import Group
from ._torch_store import Board
from ._torch_work import torch_error
from ._types import Event
from .errors import Error

_MANAGER_OPTIONS = ("token", "token_file", "logger")
_POLL_SECONDS = 0.05


class _Process:
    def __init__(self) -> None:
        self.job: Job | None = None
        #: How often this process has destroyed a default group that had formed.
        self.lives = 0
        #: For groups beside a default group of another backend.
        self.names: Counter[str] = Counter()


_process = _Process()
os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


def _sessions(world: World) -> dict[int, bool]:
    """The ranks that have had a session with this one, and whether they have one now."""
    return {p.rank: p.connected for p in world.status().peers if p.counters.sessions}


class Job:
    """This process's groups, from the first until the last is destroyed.

    Each `init_process_group` after a `destroy_process_group` begins a new life, whose worlds have
    other names. Otherwise a quick rank would join the group that a slow one has not yet left.
    """

    def __init__(self, store: Any, options: dict[str, Any]) -> None:
        settings = {key: options.pop(key) for key in _MANAGER_OPTIONS if key in options}
        self._manager = WorldManager(on_event=self._on_event, **settings)
        self._board = Board(store)
        self._options = options
        self._groups: dict[str, Group] = {}
        self._default: World | None = None
        self._names = _process.names
        self._life = 0
        #: The others had formed the default group before this process started.
        self._rejoining = False

    def make_default_group(self, description: Any) -> Group:
        board = self._board
        self._names = Counter()
        self._life = _process.lives
        for life in range(1, self._life + 1):
            board.mark(f"life/{life}")
        if description.group_rank != 0:
            board.outlive_rank_0()

        def superseded() -> bool:
            return board.marked(f"life/{self._life + 1}")

        while True:
            while superseded():
                self._life += 1
                board.mark(f"life/{self._life}")
            self._rejoining = board.marked(f"formed/{self._life}")
            world = self._join("default", description, self._options)
            if self._await_members(world, description.timeout, superseded):
                break
            world.leave(timeout=0).detach()
        board.mark(f"formed/{self._life}")
        _process.lives = self._life + 1
        self._default = world
        return self._adopt(world, description)

    def make_group(self, description: Any, options: dict[str, Any]) -> Group:
        ranks = list(description.global_ranks_in_group)
        digest = hashlib.sha256(str(ranks).encode()).hexdigest()[:8]
        # torch's own id also counts the calls that failed, which a replacement has not made.
        name = f"{digest}/{self._names[digest] + 1}"
        # Before joining, since the others would take a rank that tries again for a loss.
        self._require([rank for r, rank in enumerate(ranks) if r != description.group_rank])
        world = self._join(name, description, {**self._options, **options})
        try:
            self._await_members(world, description.timeout, lambda: False, ranks)
        except BaseException:
            with contextlib.suppress(Error):
                world.leave(timeout=0).wait()  # The next call needs the name.
            raise
        self._names[digest] += 1
        return self._adopt(world, description)

    def close_if_empty(self) -> None:
        if not self._groups:
            self._board.close()
            self._manager.close()
            if _process.job is self:
                _process.job = None

    def _join(self, name: str, description: Any, given: dict[str, Any]) -> World:
        name = f"{self._board.name}/{self._life}/{name}"
        rank, size = description.group_rank, description.group_size
        options: dict[str, Any] = {"network_interface": os.environ.get("GLOO_SOCKET_IFNAME")}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            options["device"] = f"cuda:{torch.cuda.current_device()}"
        options.update(given)
        if size == 1:
            return self._manager.join(name, rank, size, **options)
        if lookup := self._board.lookup:
            return self._manager.join(name, rank, size, lookup=lookup, **options)
        # The library cannot read this kind of store, so a host's address is passed on once.
        if rank != 0:
            address = self._board.root.get(name).decode()
            return self._manager.join(name, rank, size, address, **options)
        world = self._manager.join(name, rank, size, f"{socket.gethostname()}:0", **options)
        self._board.root.set(name, world.address)
        return world

    def _await_members(
        self,
        world: World,
        timeout: timedelta,
        superseded: Callable[[], bool],
        ranks: list[int] | None = None,
    ) -> bool:
        """False if it stopped because the others have begun a new life."""
        started = time.monotonic()
        ready = world.wait_ready(timeout=timeout or None)
        while not ready.wait_for(_POLL_SECONDS):
            if superseded():
                return False
            met = _sessions(world)
            missing = [r for r in range(world.size) if r != world.rank and r not in met]
            if not missing:
                return True  # One has come and gone before another came.
            wanted = [ranks[r] for r in missing] if ranks else []
            if not self._rejoining:
                self._require(wanted)
            elif len(self._away(wanted)) == len(missing):
                return True
            elif (met or ranks) and time.monotonic() - started > world.status().timeout:
                return True  # Those who are away must not keep a replacement from the others.
        ready.wait()
        return True

    def _away(self, ranks: list[int]) -> list[int]:
        present = _sessions(self._default) if self._default else None
        return [rank for rank in ranks if present and not present.get(rank)]

    def _require(self, ranks: list[int]) -> None:
        if not self._rejoining and (away := self._away(ranks)):
            raise dist.DistBackendError(f"new_group needs rank {away[0]}, which is lost")

    def _adopt(self, world: World, description: Any) -> Group:
        group = Group(world, description, partial(self._forget, world.name))
        self._groups[world.name] = group
        return group

    def _forget(self, name: str) -> None:
        if self._groups.pop(name, None) is not None:
            self.close_if_empty()

    def _on_event(self, event: Event) -> None:
        if event.kind == "peer_joined" and (group := self._groups.get(event.world.name)):
            group.receiver.on_peer_joined()


def create_group(description: Any, pg_options: Any) -> Group:
    """What torch calls for `init_process_group` and `new_group`."""
    if pg_options is not None and not isinstance(pg_options, Mapping):
        raise TypeError(
            "pg_options of the backend manyworld must be a dict of a world's options, "
            f"not {type(pg_options).__name__}"
        )
    options = dict(pg_options or {})
    is_default = not description.global_ranks_in_group
    job = None if is_default else _process.job
    try:
        if job is None:
            # torch has put two prefixes, the device and the group, on the default group's store.
            store = description.store.underlying_store.underlying_store
            job = _process.job = Job(store, options)
        if is_default:
            return job.make_default_group(description)
        return job.make_group(description, options)
    except BaseException as error:
        if job is not None:
            job.close_if_empty()
        if isinstance(error, Error):
            raise torch_error(error) from error
        raise
