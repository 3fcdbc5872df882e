"""Job: names the worlds of a group and its subgroups, joins them, and waits for their members."""

from __future__ import annotations

import hashlib
import logging
import os
import secrets
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, Store

from ._core import World
from ._manager import WorldManager
from ._torch_backend import Backend
from ._torch_description import Description
from ._torch_handover import AddressHandover
from ._torch_refusal import RefusalNotice
from ._torch_resizing import Unconfigured, leave_at_once
from ._torch_store import JobFlags, connect_to_store_of, has_tls_variables, open_store_for
from ._torch_work import torch_error
from ._types import Event
from .errors import Error, UnauthorizedError

_MANAGER_OPTIONS = ("token", "token_file", "allow_strangers", "encrypt", "logger")
_POLL_SECONDS = 0.05


class _Process:
    def __init__(self) -> None:
        #: By the store of their first group, on which torch makes that group's subgroups.
        self.jobs: dict[Any, Job] = {}
        #: How many first groups have formed: default groups, and each free-standing group by name.
        self.lives: Counter[str] = Counter()
        #: For groups beside a default group of another backend.
        self.names: Counter[str] = Counter()


process = _Process()
os.register_at_fork(after_in_child=process.__init__)  # type: ignore[misc]


def _sessions(world: World) -> dict[int, bool]:
    """The ranks that have had a session with this one, and whether they have one now."""
    return {p.rank: p.connected for p in world.status().peers if p.counters.sessions}


def _default_interface(flags: JobFlags) -> str | None:
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return named
    # Only the ranks on rank 0's machine need to know it as loopback: torch's store listens on every
    # interface. Some versions of Kubeflow rely on that, and so may the first of several nodes.
    several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
    kubeflow_master = os.environ.get("HOSTNAME", "").endswith("-master-0")
    return "lo" if flags.on_loopback and not several_nodes and not kubeflow_master else None


def _default_gpu(description: Description) -> str | None:
    """It never initialises CUDA, which a program on the CPU must not pay for."""
    if not description.serves_cuda:
        return None
    if description.bound_device is not None and description.bound_device.type == "cuda":
        return str(description.bound_device)
    started = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
    return f"cuda:{torch.cuda.current_device()}" if started else None


class Job:
    """A group and its subgroups, from the first until the last is destroyed.

    The first group is torch's default group, or a free-standing one: a group on a store of its own,
    whose members can come from several jobs. Each has its own Job, so their names never mix.

    Each `init_process_group` after a `destroy_process_group` begins a new life, whose worlds have
    other names. Otherwise a quick rank would join the group that a slow one has not yet left.
    """

    def __init__(self, store: Any, options: dict[str, Any]) -> None:
        settings = {key: options.pop(key) for key in _MANAGER_OPTIONS if key in options}
        # A future's callback may wait for another group's future, as in DDP's hooks, so each group
        # must be able to have a thread.
        self._manager = WorldManager(
            on_event=self._on_event, max_callback_threads=2**31 - 1, **settings
        )
        self.logger = settings.get("logger") or logging.getLogger("manyworld")
        self._flags = JobFlags(store)
        self._options = options
        self._backends: list[Backend] = []
        #: Holds the listings of hosts that cannot publish them in the store.
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._first: World | None = None
        self._names = process.names
        self._life = 0
        #: Names the first group's members, once a shrink or a reconfigure has changed them.
        self.roster = ""
        self._doorway: World | None = None
        self._has_store = True
        #: The worlds whose rank 0 has said goodbye, by name.
        self._without_rank_0: set[str] = set()
        #: The others had formed the first group before this process started.
        self._rejoining = False

    def make_first_group(self, description: Description, is_default: bool) -> Backend:
        options = self._complete(self._options, description)
        if description.reconfigurable:
            placeholder = cast(World, Unconfigured(description.rank, description.size))
            return self.adopt(Backend(self, placeholder, description, options))
        flags = self._flags
        lives_key = "default" if is_default else flags.name
        self._names = Counter()
        self._life = process.lives[lives_key]
        for life in range(1, self._life + 1):
            flags.mark(f"life/{life}")
        if is_default and description.rank != 0:
            flags.outlive_rank_0()

        def superseded() -> bool:
            return flags.marked(f"life/{self._life + 1}")

        while True:
            while superseded():
                self._life += 1
                flags.mark(f"life/{self._life}")
            self._rejoining = flags.marked(f"formed/{self._life}")
            notice = self._refusal_notice("default", description)
            world = self._join("default", description, options)
            if self._await_members(world, description.timeout, superseded, notice):
                break
            world.leave(timeout=0).detach()
        flags.mark(f"formed/{self._life}")
        process.lives[lives_key] = self._life + 1
        self._first = world
        return self.adopt(Backend(self, world, description, options))

    def make_subgroup(self, description: Description, options: dict[str, Any]) -> Backend:
        if not self._has_store:
            raise dist.DistBackendError("new_group needs torch's store, which was rank 0's")
        ranks = description.global_ranks
        digest = hashlib.sha256(f"{self.roster}{ranks}".encode()).hexdigest()[:8]
        # torch's own id also counts the calls that failed, which a replacement has not made.
        names_key = f"{self._flags.name}/{digest}"
        name = f"{digest}/{self._names[names_key] + 1}"
        # Before joining, since the others would take a rank that tries again for a loss.
        self._require([rank for r, rank in enumerate(ranks) if r != description.rank])
        notice = self._refusal_notice(name, description)
        options = self._complete({**self._options, **options}, description)
        world = self._join(name, description, options)
        handover = self._first and AddressHandover(self._first, world, ranks)

        def was_told_address() -> bool:
            if handover and self._rank_0_took_the_store():
                handover.advance()
            return bool(handover and handover.address)

        try:
            self._await_members(world, description.timeout, was_told_address, notice, ranks)
            if handover and handover.address:
                leave_at_once(world)
                place = world.name, world.rank, world.size, handover.address
                world = self._manager.join(*place, **options)
                self._await_members(world, description.timeout, lambda: False, notice, ranks)
        except BaseException:
            leave_at_once(world)  # The next call needs the name.
            raise
        self._names[names_key] += 1
        return self.adopt(Backend(self, world, description, options))

    def split(self, parent: Backend, ranks: list[int], timeout: timedelta) -> Backend:
        known = parent.description.global_ranks or range(parent.world.size)
        description = replace(
            parent.description,
            rank=ranks.index(parent.world.rank),
            size=len(ranks),
            timeout=timeout,
            global_ranks=[known[rank] for rank in ranks],
        )
        try:
            return self.make_subgroup(description, parent.world_options)
        except Error as error:
            raise torch_error(error) from error

    def carry_on_in(self, world: World, roster: str) -> None:
        """From now on, subgroups are made of the ranks of `world`."""
        self._first, self.roster, self._names = world, roster, Counter()
        self._rejoining = False

    @property
    def store_dies_with_rank_0(self) -> bool:
        return self._flags.dies_with_rank_0

    def move_store(self, world: World, options: dict[str, Any], seconds: float) -> Store:
        """Rank 0 of `world` opens a TCPStore in place of the old one. All its ranks call this.

        If that rank is lost meanwhile, the others do without until the next shrink opens one.
        """
        timeout = timedelta(seconds=seconds)
        opened: Store | None
        if self._flags.encrypted and not has_tls_variables():
            opened = None  # The keys were arguments of the old store, and it must not be unguarded.
        elif world.rank == 0:
            host = self.doorway(options).address.rpartition(":")[0].strip("[]")
            opened = open_store_for(world, host, timeout)
        else:
            opened = connect_to_store_of(world, timeout)
        self._has_store = opened is not None
        if opened is not None:
            self._flags.close()
            self._flags = JobFlags(opened)
        store = opened or HashStore()
        process.jobs[store] = self
        return store

    def doorway(self, options: dict[str, Any]) -> World:
        """A world that nobody joins. It holds the address at which this process can host others."""
        if self._doorway is None:
            self._doorway = self._host(secrets.token_hex(8), 2, {**options, "device": None})
        return self._doorway

    def join_directly(
        self, name: str, rank: int, size: int, address: str, options: dict[str, Any]
    ) -> World:
        """`address` is that of rank 0's doorway."""
        if rank == 0:
            return self._host(name, size, options)
        return self._manager.join(name, rank, size, address, **options)

    def close_if_empty(self) -> None:
        if not self._backends:
            self._flags.close()
            process.jobs = {store: job for store, job in process.jobs.items() if job is not self}
            try:
                self._manager.close()
            finally:
                if self._folder is not None:
                    self._folder.cleanup()

    def _complete(self, given: dict[str, Any], description: Description) -> dict[str, Any]:
        """The options of a world: those that were given, and the backend's defaults."""
        interface = _default_interface(self._flags)
        return {"network_interface": interface, "device": _default_gpu(description), **given}

    def _host(self, name: str, size: int, options: dict[str, Any]) -> World:
        """Hosts a world without the store. The others need to be told its `address`."""
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="manyworld-")
        # With a lookup, the library picks the address at which this machine is likeliest reached.
        return self._manager.join(name, 0, size, lookup=f"file://{self._folder.name}/a", **options)

    def _refusal_notice(self, name: str, description: Description) -> RefusalNotice | None:
        """None once the job runs, since from then on one rank's mistake is only its own."""
        if self._rejoining or self._first is not None or description.size == 1:
            return None
        # With the id, so that a rank that has strayed in from another job cannot stop this one.
        key = f"{self._flags.name}/refused/{self._options.get('job')}/{self._life}/{name}"
        return RefusalNotice(self._flags.root, key, description.rank, description.size)

    def _join(self, name: str, description: Description, options: dict[str, Any]) -> World:
        name = f"{self._flags.name}/{self._life}/{name}"
        rank, size = description.rank, description.size
        if size == 1:
            return self._manager.join(name, rank, size, **options)
        if lookup := self._flags.lookup:
            return self._manager.join(name, rank, size, lookup=lookup, **options)
        # The library cannot read this kind of store, so a host's address is passed on once.
        if rank != 0:
            address = self._flags.root.get(name).decode()
            return self._manager.join(name, rank, size, address, **options)
        world = self._host(name, size, options)
        self._flags.root.set(name, world.address)
        return world

    def _await_members(
        self,
        world: World,
        timeout: timedelta,
        superseded: Callable[[], bool],
        notice: RefusalNotice | None,
        ranks: list[int] | None = None,
    ) -> bool:
        """False if it stopped because the world is `superseded`, and must be joined anew."""
        started = time.monotonic()
        ready = world.wait_ready(timeout=timeout or None)
        while not ready.wait_for(_POLL_SECONDS):
            if superseded():
                return False
            if notice is not None:
                notice.check()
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
        try:
            ready.wait()
        except UnauthorizedError as error:
            if notice is not None:
                notice.post(str(error))
            raise
        return True

    def _rank_0_took_the_store(self) -> bool:
        """It has finished. One that has died is expected back, with a new store."""
        first = self._first
        has_left = first is not None and first.name in self._without_rank_0 and not first.peer(0)
        return has_left and self.store_dies_with_rank_0

    def _away(self, ranks: list[int]) -> list[int]:
        present = _sessions(self._first) if self._first else None
        return [rank for rank in ranks if present and not present.get(rank)]

    def _require(self, ranks: list[int]) -> None:
        if not self._rejoining and (away := self._away(ranks)):
            raise dist.DistBackendError(f"new_group needs rank {away[0]}, which is lost")

    def adopt(self, backend: Backend) -> Backend:
        self._backends = [*self._backends, backend]
        return backend

    def forget(self, backend: Backend) -> None:
        if backend in self._backends:
            self._backends = [other for other in self._backends if other is not backend]
            self.close_if_empty()

    def _on_event(self, event: Event) -> None:
        if event.kind == "peer_left" and event.peer is not None and event.peer.rank == 0:
            self._without_rank_0.add(event.world.name)
        if event.kind == "peer_joined":
            for backend in self._backends:
                if backend.world.name == event.world.name:
                    backend.receiver.on_peer_joined()
