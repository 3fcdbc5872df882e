"""Changes who is in a group: the two ways to shrink, and torch's reconfigure interface."""

from __future__ import annotations

import contextlib
import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NoReturn

import torch.distributed as dist
from torch._C._distributed_c10d import HashStore, PrefixStore, Store

from ._core import World
from ._torch_description import variables_of
from ._torch_work import Work, torch_error
from .errors import Error, MismatchError, PeerError, TimeoutError

if TYPE_CHECKING:
    from ._torch_backend import Backend

_HANDLE = re.compile(r"manyworld:(?P<rank>\d+):[0-9a-f]+@(?P<address>\S+)")


def leave_at_once(world: World) -> None:
    # It fails if it had to cut something off, and has left all the same.
    with contextlib.suppress(Error):
        if isinstance(world, World):
            world.leave(timeout=0).wait()


def _shrink_options(given: Any, backend: Backend) -> dict[str, Any]:
    options = {"timeout": backend.timeout, "min_size": backend.original_size // 2 + 1}
    if given is None:
        return options
    if not isinstance(given, Mapping) or not set(given) <= set(options):
        raise TypeError(
            f"pg_options of shrink_group must be a dict of timeout and min_size, not {given!r}"
        )
    return {**options, **given}


@dataclass(frozen=True)
class _Agreed:
    """As the `pg_options` of `dist.shrink_group`, it brings a world that is shrunk already."""

    world: World


class _LentStore(PrefixStore):
    """Keeps torch's shrink from connecting to `store` again, whose server may just have died.

    torch would wait for it until its timeout, and then raise with the old group destroyed.
    """

    def __init__(self, store: Store) -> None:
        super().__init__("", store)
        self.store = store

    def clone(self) -> Store:
        return self.store


@contextlib.contextmanager
def _left_on_failure(world: World) -> Iterator[None]:
    try:
        yield
    except BaseException:
        leave_at_once(world)
        raise


def _agree(parent: Backend, excluded: list[int], options: dict[str, Any]) -> World:
    """Once the ranks have agreed, no other rank's fault may fail the shrink on this one.

    Some survivors would go on in the new group and the rest in the old, never to meet again. So all
    go on, and hear of the fault from the new group's first collective.
    """
    try:
        with parent.regrouping.announced():
            world = parent.world.shrink(exclude=excluded, **options).wait()
        with _left_on_failure(world), contextlib.suppress(PeerError, MismatchError, TimeoutError):
            # No rank should leave the parent while another one still needs it.
            world.barrier(timeout=options["timeout"]).wait()
    except Error as error:
        raise torch_error(error) from error
    return world


def shrink_to_survivors(
    parent: Backend, group: dist.ProcessGroup, given: dict[str, Any]
) -> dist.ProcessGroup:
    """Agrees on the lost ranks first, since torch needs their list."""
    if not parent.supports_shrinking:
        raise NotImplementedError("to shrink a group needs torch 2.14.1 or newer")
    if parent.description.mixed:
        raise ValueError("a group that has a second backend cannot be shrunk")
    options = _shrink_options(given, parent)
    was_shrunk = bool(parent.world.parent_ranks)
    patience = parent.world.status().timeout
    while True:
        world = _agree(parent, [], options)
        if lost := sorted(set(range(group.size())) - set(world.parent_ranks)):
            with _left_on_failure(world):
                agreed: Any = _Agreed(world)
                return dist.distributed_c10d.shrink_group(lost, group, pg_options=agreed)
        if was_shrunk:
            _move(parent, world, world.name)  # The shrink has closed its old world.
            return group
        try:
            parent.regrouping.regroup(patience)  # Only the original world takes replacements.
            return group
        except TimeoutError:
            patience *= 2  # All have just met, so one was probably lost since. Agree again.
        except Error as error:
            raise torch_error(error) from error


def _move(backend: Backend, world: World, roster: str) -> None:
    if not backend.description.global_ranks:
        backend.job.carry_on_in(world, roster)
    backend.move_to(world)


def shrink(parent: Backend, excluded: list[int], pg_options: Any) -> Backend:
    """torch destroys `parent` afterwards, and puts the result into a new ProcessGroup."""
    kept = [rank for rank in range(parent.world.size) if rank not in excluded]
    if isinstance(pg_options, _Agreed):
        world = pg_options.world
    else:
        options = _shrink_options(pg_options, parent)
        # torch numbers the new ranks itself, so the world may not leave out any other.
        options["min_size"] = max(options["min_size"], len(kept))
        world = _agree(parent, excluded, options)
    try:
        with _left_on_failure(world):
            _keep_a_store(parent, world, kept)
    except Error as error:
        raise torch_error(error) from error
    global_ranks = parent.description.global_ranks
    description = replace(
        parent.description,
        rank=world.rank,
        size=world.size,
        global_ranks=global_ranks and [global_ranks[rank] for rank in kept],
    )
    shrunk = type(parent)(parent.job, world, description, parent.world_options)
    shrunk.original_size, shrunk.timeout = parent.original_size, parent.timeout
    return parent.job.adopt(shrunk)


def _group_of(backend: Backend) -> dist.ProcessGroup | None:
    from ._torch_group import backend_of

    groups = dist.distributed_c10d._world.pg_map
    return next((group for group in groups if backend_of(group) is backend), None)


def _global_ranks(backend: Backend) -> list[int]:
    """What torch's table must list for the group, in the order of its own ranks."""
    return backend.description.global_ranks or list(range(backend.world.size))


def _keep_a_store(parent: Backend, world: World, kept: list[int]) -> None:
    """torch connects the new group to its parent's store, which can have died with rank 0."""
    job, groups = parent.job, dist.distributed_c10d._world.pg_map
    group = _group_of(parent)
    if group is None:
        return
    name, store = groups[group]
    if group is dist.group.WORLD:
        if 0 not in kept and job.store_dies_with_rank_0:
            store = job.move_store(world, parent.world_options, parent.timeout)
        job.carry_on_in(world, f"{job.roster}/{kept}")
        store = _LentStore(store)
    elif job.store_dies_with_rank_0:
        store = HashStore()  # Only the default group's store is needed again.
    groups[group] = name, store


def mend_shrunk_group(backend: Backend) -> None:
    """Call it when torch names a group, which is its last step in making a shrunk one.

    torch has registered the backend as gloo or NCCL, and for one device. DDP would then take it for
    an object of gloo's class, and could crash.

    torch is also about to make its table of global ranks from a wrong list: it takes the excluded
    ranks of a subgroup for global ones, and does not renumber the default group.
    """
    from ._torch_group import register

    variables = variables_of("_create_shrunk_process_group")
    if (group := variables.get("new_pg")) is not None:
        register(backend, group)
        # In place, since the caller makes the table from the same list.
        variables.get("remaining_ranks", [])[:] = _global_ranks(backend)
    metadata = variables.get("metadata", {})
    if isinstance(lent := metadata.get("store"), _LentStore):
        metadata["store"] = lent.store


class Unconfigured:
    """Stands for the world of a group with `enable_reconfigure`, until it has one."""

    name = ""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def __getattr__(self, name: str) -> NoReturn:
        raise dist.DistBackendError("the group has no members yet; call reconfigure first")


def handle_of(backend: Backend) -> str:
    doorway = backend.job.doorway(backend.world_options)
    rank = _global_ranks(backend)[backend.world.rank]
    return f"manyworld:{rank}:{doorway.name}@{doorway.address}"


def _parse(handle: str) -> re.Match[str]:
    if (match := _HANDLE.fullmatch(handle)) is None:
        raise ValueError(f"{handle!r} is not a reconfigure handle of the backend manyworld")
    return match


def reconfigure(backend: Backend, opts: Any) -> Work:
    """Leaves the backend's world for a new one. It needs no store, and no rank of the old world."""
    members = [_parse(handle) for handle in opts.handles]
    if isinstance(opts.handles, set):
        members.sort(key=lambda member: (int(member["rank"]), member[0]))
    # Without the rank, which has changed if the handle is from before the last reconfigure.
    processes = [member[0].split(":", 2)[2] for member in members]
    own = handle_of(backend).split(":", 2)[2]
    if len(set(processes)) < len(processes) or own not in processes:
        raise ValueError("handles must have each member's handle once, and this rank's too")
    is_subgroup = bool(backend.description.global_ranks)
    global_ranks = [int(member["rank"]) for member in members] if is_subgroup else []
    if len(set(global_ranks)) < len(global_ranks):
        raise ValueError(f"a subgroup's members must differ in their global ranks: {global_ranks}")
    if opts.uuid in backend.used_uuids:
        raise ValueError(f"the uuid {opts.uuid} has been used before; give a new one each time")
    name = f"reconfigured/{opts.uuid}/{hashlib.sha256(str(processes).encode()).hexdigest()[:16]}"
    # The members may come from several launches.
    options = {**backend.world_options, "job": None}
    rank, address = processes.index(own), members[0]["address"]
    try:
        world = backend.job.join_directly(name, rank, len(members), address, options)
    except Error as error:
        raise torch_error(error) from error
    backend.used_uuids.add(opts.uuid)
    leave_at_once(backend.world)
    backend.description = replace(backend.description, global_ranks=global_ranks)
    _move(backend, world, name)
    if (group := _group_of(backend)) is not None:  # torch would keep its old table.
        table = {global_rank: rank for rank, global_rank in enumerate(_global_ranks(backend))}
        dist.distributed_c10d._world.pg_group_ranks[group] = table
    backend.original_size = world.size
    return Work(world.wait_ready(timeout=opts.timeout or backend.timeout), [])
