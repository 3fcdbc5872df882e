"""`regroup`, `shrink` and `discard_messages`, for the process groups of torch.distributed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._core import World

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ._torch_backend import Backend
    from ._types import Seconds


def regroup(group: ProcessGroup | World | None = None, *, timeout: Seconds | None = None) -> None:
    """Makes the collectives of `group` work again after one has failed. None is the default group.

    It returns once the group is whole and every rank has called it. A restarted rank need not,
    since its first collective counts. After `timeout`, by default the group's, it raises
    DistBackendError. A World raises its own errors.

    While it waits, the sends and receives that a torch group's other ranks are blocked in raise
    DistBackendError, so that those ranks come here too.
    """
    if isinstance(group, World):
        group.regroup(timeout=timeout).wait()
    elif (backend := _backend(group)) is not None:
        backend.regroup(timeout)


def shrink(
    group: ProcessGroup | None = None,
    *,
    timeout: Seconds | None = None,
    min_size: int | None = None,
) -> ProcessGroup:
    """`dist.shrink_group`, for survivors that need not know who is lost. None is the default group.

    Every survivor calls it, and gets the new group. If no rank is lost, that is `group` itself,
    whose collectives work again. Blocked sends and receives raise as they do for `regroup`.
    """
    import torch.distributed as dist

    from ._torch_resizing import shrink_to_survivors

    backend = _backend(group)
    group = dist.group.WORLD if group is None else group
    if backend is None or group is None:
        raise ValueError("only a member of a group can shrink it")
    options = {"timeout": timeout, "min_size": min_size}
    given = {name: value for name, value in options.items() if value is not None}
    return shrink_to_survivors(backend, group, given)


def discard_messages(group: ProcessGroup | None = None) -> None:
    """Clears `group` of what a step that failed has left behind. It is a collective.

    It cancels this rank's pending sends and receives, and drops the messages that the other ranks
    sent before their own calls. None is the default group.
    """
    if (backend := _backend(group)) is not None:
        backend.discard_messages()


def _backend(group: object) -> Backend | None:
    """None if this rank is not in the group."""
    import torch.distributed as dist

    from ._torch_group import backend_of

    if group is None:
        group = dist.group.WORLD
    if group is None:
        raise ValueError("there is no default group; call init_process_group first")
    if isinstance(group, dist.ProcessGroup):
        if (backend := backend_of(group)) is None:
            raise ValueError(f"group has the backend {dist.get_backend(group)}, not manyworld")
        return backend
    if not isinstance(group, int) or group != dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"group must be a process group, not {type(group).__name__}")
    return None
