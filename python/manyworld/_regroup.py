"""`regroup`, for the process groups of torch.distributed."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ._core import World

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

    from ._types import Seconds


def regroup(group: ProcessGroup | World | None = None, *, timeout: Seconds | None = None) -> None:
    """Makes the collectives of `group` work again after one has failed. None is the default group.

    It returns once the group is whole and every rank has called it. A restarted rank need not,
    since its first collective counts. After `timeout`, by default the group's, it raises
    DistBackendError. A World raises its own errors.
    """
    if isinstance(group, World):
        group.regroup(timeout=timeout).wait()
        return

    import torch.distributed as dist

    from ._torch_group import Group

    if group is None:
        group = dist.group.WORLD
    if group is None:
        raise ValueError("there is no default group; call init_process_group first")
    if isinstance(group, Group):
        group.regroup(timeout)
    elif isinstance(group, dist.ProcessGroup):
        raise ValueError(f"group has the backend {dist.get_backend(group)}, not manyworld")
    elif not isinstance(group, int) or group != dist.GroupMember.NON_GROUP_MEMBER:
        raise TypeError(f"group must be a process group, not {type(group).__name__}")
