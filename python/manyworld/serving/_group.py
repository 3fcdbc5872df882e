"""Finds the world behind a replica's `group`."""

from __future__ import annotations

import sys

from .._core import World


def world_of(group: object) -> World | None:
    if group is None or isinstance(group, World):
        return group
    # A program that has a torch group has imported this.
    dist = sys.modules.get("torch.distributed")
    if dist is not None and isinstance(group, dist.ProcessGroup):
        from .._torch_group import backend_of

        if (backend := backend_of(group)) is not None:
            return backend.world
        raise ValueError(
            f"group has the backend {group.name()}, and a replica needs the backend manyworld, "
            "since it must regroup after a failure"
        )
    if dist is not None and isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
        raise ValueError("this rank is not a member of group")
    raise TypeError(f"group must be a World or a torch process group, not {type(group).__name__}")
