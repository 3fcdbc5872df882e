"""Description: what torch asks for when it makes a group."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch


@dataclass(frozen=True)
class Description:
    rank: int
    size: int
    #: To torch, zero means no limit.
    timeout: timedelta
    #: The members' ranks in the first group of their job. Empty for that group itself.
    global_ranks: list[int]
    #: The `device_id` of `init_process_group`.
    bound_device: torch.device | None = None
    #: False if torch gives the group's CUDA tensors to another backend.
    serves_cuda: bool = True
    #: The group has other backends too, or might have.
    mixed: bool = False
    reconfigurable: bool = False


def variables_of(caller: str) -> dict[str, Any]:
    """The local variables of a function of torch's that has led to this call, if one has."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != caller:
        frame = frame.f_back
    return {} if frame is None else frame.f_locals


def describe(request: Any) -> Description:
    """`request` is the first argument that torch gives to a backend's creator."""
    # It has neither the group's other backends nor, in an older torch, its device.
    variables = variables_of("_new_process_group_helper")
    config = variables.get("backend_config")
    backends = {} if config is None else config.get_device_backend_map()
    return Description(
        rank=request.group_rank,
        size=request.group_size,
        timeout=request.timeout,
        global_ranks=list(request.global_ranks_in_group),
        bound_device=variables.get("device_id"),
        serves_cuda=backends.get("cuda", "manyworld") == "manyworld",
        mixed=set(backends.values()) != {"manyworld"},
        reconfigurable=getattr(request, "enable_reconfigure", False),
    )
