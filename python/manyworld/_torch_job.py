"""Makes process groups: names their worlds, joins them, and waits until they can be used."""

from __future__ import annotations

import contextlib
import hashlib
import logging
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

from ._core import World, options_from_env
from ._manager import WorldManager
from ._torch_group import Group
from ._torch_refusal import RefusalNotice
from ._torch_store import JobFlags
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


_process = _Process()
os.register_at_fork(after_in_child=_process.__init__)  # type: ignore[misc]


def _sessions(world: World) -> dict[int, bool]:
    """The ranks that have had a session with this one, and whether they have one now."""
    return {p.rank: p.connected for p in world.status().peers if p.counters.sessions}


def _launchers_job(rank: int, size: int) -> str | None:
    """The job id of a default group with this rank and size."""
    # The init method has no bearing on the id, and this one needs no variables.
    return options_from_env("store://torch", rank=rank, size=size).get("job")


def _default_interface(flags: JobFlags) -> str | None:
    if named := os.environ.get("GLOO_SOCKET_IFNAME"):
        return named
    # Only the ranks on rank 0's machine need to know it as loopback: torch's store listens on every
    # interface. Some versions of Kubeflow rely on that, and so may the first of several nodes.
    several_nodes = os.environ.get("GROUP_WORLD_SIZE", "1") != "1"
    kubeflow_master = os.environ.get("HOSTNAME", "").endswith("-master-0")
    return "lo" if flags.on_loopback and not several_nodes and not kubeflow_master else None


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
        self._logger = settings.get("logger") or logging.getLogger("manyworld")
        self._flags = JobFlags(store)
        self._options = options
        self._groups: dict[str, Group] = {}
        self._first: World | None = None
        self._names = _process.names
        self._life = 0
        #: The others had formed the first group before this process started.
        self._rejoining = False

    def make_first_group(self, description: Any, is_default: bool) -> Group:
        flags = self._flags
        lives_key = "default" if is_default else flags.name
        self._names = Counter()
        self._life = _process.lives[lives_key]
        for life in range(1, self._life + 1):
            flags.mark(f"life/{life}")
        if is_default and description.group_rank != 0:
            flags.outlive_rank_0()

        def superseded() -> bool:
            return flags.marked(f"life/{self._life + 1}")

        while True:
            while superseded():
                self._life += 1
                flags.mark(f"life/{self._life}")
            self._rejoining = flags.marked(f"formed/{self._life}")
            notice = self._refusal_notice("default", description)
            world = self._join("default", description, self._options)
            if self._await_members(world, description.timeout, superseded, notice):
                break
            world.leave(timeout=0).detach()
        flags.mark(f"formed/{self._life}")
        _process.lives[lives_key] = self._life + 1
        self._first = world
        return self._adopt(world, description)

    def make_subgroup(self, description: Any, options: dict[str, Any]) -> Group:
        ranks = list(description.global_ranks_in_group)
        digest = hashlib.sha256(str(ranks).encode()).hexdigest()[:8]
        # torch's own id also counts the calls that failed, which a replacement has not made.
        names_key = f"{self._flags.name}/{digest}"
        name = f"{digest}/{self._names[names_key] + 1}"
        # Before joining, since the others would take a rank that tries again for a loss.
        self._require([rank for r, rank in enumerate(ranks) if r != description.group_rank])
        notice = self._refusal_notice(name, description)
        world = self._join(name, description, {**self._options, **options})
        try:
            self._await_members(world, description.timeout, lambda: False, notice, ranks)
        except BaseException:
            with contextlib.suppress(Error):
                world.leave(timeout=0).wait()  # The next call needs the name.
            raise
        self._names[names_key] += 1
        return self._adopt(world, description)

    def close_if_empty(self) -> None:
        if not self._groups:
            self._flags.close()
            _process.jobs = {store: job for store, job in _process.jobs.items() if job is not self}
            self._manager.close()

    def _refusal_notice(self, name: str, description: Any) -> RefusalNotice | None:
        """None once the job runs, since from then on one rank's mistake is only its own."""
        if self._rejoining or self._first is not None or description.group_size == 1:
            return None
        # With the id, so that a rank that has strayed in from another job cannot stop this one.
        key = f"{self._flags.name}/refused/{self._options.get('job')}/{self._life}/{name}"
        return RefusalNotice(self._flags.root, key, description.group_rank, description.group_size)

    def _join(self, name: str, description: Any, given: dict[str, Any]) -> World:
        name = f"{self._flags.name}/{self._life}/{name}"
        rank, size = description.group_rank, description.group_size
        options: dict[str, Any] = {"network_interface": _default_interface(self._flags)}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            options["device"] = f"cuda:{torch.cuda.current_device()}"
        options.update(given)
        if size == 1:
            return self._manager.join(name, rank, size, **options)
        if lookup := self._flags.lookup:
            return self._manager.join(name, rank, size, lookup=lookup, **options)
        # The library cannot read this kind of store, so a host's address is passed on once.
        if rank != 0:
            address = self._flags.root.get(name).decode()
            return self._manager.join(name, rank, size, address, **options)
        world = self._manager.join(name, rank, size, f"{socket.gethostname()}:0", **options)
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
        """False if it stopped because the others have begun a new life."""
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

    def _away(self, ranks: list[int]) -> list[int]:
        present = _sessions(self._first) if self._first else None
        return [rank for rank in ranks if present and not present.get(rank)]

    def _require(self, ranks: list[int]) -> None:
        if not self._rejoining and (away := self._away(ranks)):
            raise dist.DistBackendError(f"new_group needs rank {away[0]}, which is lost")

    def _adopt(self, world: World, description: Any) -> Group:
        group = Group(world, description, self._logger, partial(self._forget, world.name))
        self._groups[world.name] = group
        return group

    def _forget(self, name: str) -> None:
        if self._groups.pop(name, None) is not None:
            self.close_if_empty()

    def _on_event(self, event: Event) -> None:
        if event.kind == "peer_joined" and (group := self._groups.get(event.world.name)):
            group.receiver.on_peer_joined()


def _is_default(description: Any) -> bool:
    """Tells the default group from a free-standing one. All of its members must find the same."""
    if purpose := getattr(description, "group_desc", ""):
        return bool(purpose == "default_pg")
    # An older torch does not say. It numbers its own groups, and programs name theirs.
    return bool(description.group_id.isdigit())


def _is_subgroup(description: Any, store: Any) -> bool:
    ranks = description.global_ranks_in_group
    return bool(ranks) and store is dist.distributed_c10d._get_default_store()


def create_group(description: Any, pg_options: Any) -> Group:
    """What torch calls for `init_process_group`, `new_group` and a free-standing group."""
    if pg_options is not None and not isinstance(pg_options, Mapping):
        raise TypeError(
            "pg_options of the backend manyworld must be a dict of a world's options, "
            f"not {type(pg_options).__name__}"
        )
    options = dict(pg_options or {})
    # torch has put two prefixes on the store that it was given: the group's name, then the device.
    own_store = description.store.underlying_store
    given_store = own_store.underlying_store
    job = None
    try:
        if _is_subgroup(description, given_store):
            job = _process.jobs.get(given_store)
            if job is None:  # The default group has another backend.
                options.setdefault("job", _launchers_job(dist.get_rank(), dist.get_world_size()))
                job = _process.jobs[given_store] = Job(given_store, options)
            return job.make_subgroup(description, options)
        is_default = _is_default(description)
        if is_default:
            rank, size = description.group_rank, description.group_size
            options.setdefault("job", _launchers_job(rank, size))
        # Only their names tell two free-standing groups on one store apart.
        job = _process.jobs[own_store] = Job(given_store if is_default else own_store, options)
        return job.make_first_group(description, is_default)
    except BaseException as error:
        if job is not None:
            job.close_if_empty()
        if isinstance(error, Error):
            raise torch_error(error) from error
        raise
