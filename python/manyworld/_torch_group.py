"""Group: the ProcessGroup around a Backend that has a group to itself.

torch's plain ProcessGroup would do, but its dispatcher takes longer than a whole small message. So
this one hands sends and receives straight to the backend, unless something is watching.
"""

# mypy: disable-error-code="override"

from __future__ import annotations

import contextlib
import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._core import World
from ._torch_backend import Backend
from ._torch_features import count_dispatch_modes, is_profiling, registers_works, untraced

DEVICES = torch.device("cpu"), torch.device("cuda")


def register(backend: Backend, group: dist.ProcessGroup) -> None:
    """Gives `backend` all the devices of `group`."""
    group._set_default_backend(group.BackendType.CUSTOM)
    for device in DEVICES:
        group._register_backend(device, group.BackendType.CUSTOM, backend)


@untraced
class BaseGroup(dist.ProcessGroup):
    """What a Group has in common with the adapter for older torches."""

    backend: Backend

    def __repr__(self) -> str:
        return f"<manyworld group {self.world.name!r}, rank {self.rank()} of {self.size()}>"

    @property
    def world(self) -> World:
        return self.backend.world

    def getBackendName(self) -> str:
        return "manyworld"

    # `reconfigure` changes these.

    def getRank(self) -> int:
        return self.backend.world.rank

    def getSize(self) -> int:
        return self.backend.world.size

    def _register(self) -> None:
        self.backend.renumbers = True
        register(self.backend, self)


@untraced
class Group(BaseGroup):
    def __init__(self, backend: Backend, store: Any) -> None:
        super().__init__(store, backend.world.rank, backend.world.size)
        self.backend = backend
        self._hooked = os.environ.get("TORCH_DIST_NAN_CHECK") == "1"
        self._register()

    def register_pre_hook(self, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        super().register_pre_hook(*args, **kwargs)

    def register_post_hook(self, *args: Any, **kwargs: Any) -> None:
        self._hooked = True
        super().register_post_hook(*args, **kwargs)

    def _needs_dispatcher(self, tensors: list[Tensor]) -> object:
        return (
            len(tensors) != 1
            or type(tensors[0]) is not Tensor
            or self._hooked
            or count_dispatch_modes()
            or is_profiling()
            or registers_works()
        )

    def send(self, tensors: list[Tensor], dstRank: int, tag: int) -> dist.Work:
        if self._needs_dispatcher(tensors):
            return super().send(tensors, dstRank, tag)
        return self.backend.send(tensors, dstRank, tag)

    def recv(self, tensors: list[Tensor], srcRank: int, tag: int) -> dist.Work:
        if self._needs_dispatcher(tensors):
            return super().recv(tensors, srcRank, tag)
        return self.backend.recv(tensors, srcRank, tag)

    def recv_anysource(self, tensors: list[Tensor], tag: int) -> dist.Work:
        if self._needs_dispatcher(tensors):
            return super().recv_anysource(tensors, tag)
        return self.backend.recv_anysource(tensors, tag)


def backend_of(group: dist.ProcessGroup) -> Backend | None:
    """None if no device of the group has the backend manyworld."""
    for device in DEVICES:
        with contextlib.suppress(RuntimeError):
            backend = group._get_backend(device)
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            if isinstance(backend := getattr(backend, "wrapped_pg", backend), Backend):
                return backend
    return None
