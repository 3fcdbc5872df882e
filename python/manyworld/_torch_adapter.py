"""AdaptedGroup: for a torch whose dispatcher cannot reach a Backend that is written in Python.

It takes the place of the dispatcher, and of the bindings that give each call its other forms.
"""

# mypy: disable-error-code="override, assignment"

from __future__ import annotations

import operator
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from ._torch_backend import Backend, CallOptions, unsupported
from ._torch_features import PYTHON_BACKENDS, untraced
from ._torch_group import DEVICES, BaseGroup

_Convert = Callable[[Any], Any]


def _same(value: Any) -> Any:
    return value


def _list(value: Any) -> list[Tensor]:
    return [value] if isinstance(value, Tensor) else list(value)


def _lists(value: Any) -> list[list[Tensor]]:
    return [list(value)] if value and isinstance(value[0], Tensor) else list(value)


def _sizes(value: Any) -> list[int]:
    return [operator.index(size) for size in value]


def _take(keywords: dict[str, Any], prefix: str) -> Any:
    """The forms of one call name an argument `input`, `input_tensor` or `input_tensors`."""
    names = [name for name in keywords if name.startswith(prefix)]
    if not names:
        raise TypeError(f"the argument {prefix} is missing")
    return keywords.pop(min(names, key=lambda name: "split" in name))


def _options(names: tuple[str, ...], given: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    """torch's own object of options, or one made from `root`, `op` and `timeout`."""
    if "opts" in keywords:
        return keywords["opts"]
    if len(given) == 1 and hasattr(given[0], "timeout"):
        return given[0]
    named = dict(zip(names, given, strict=False), **keywords)
    if len(given) > len(names) or not set(named) <= set(names):
        raise TypeError(f"after the tensors, this call takes opts, or {', '.join(names)}")
    return CallOptions(
        rootRank=operator.index(named.get("root", 0)),
        reduceOp=named.get("op", dist.ReduceOp.SUM),
        timeout=named.get("timeout"),
    )


def _collective(method: str, *options: str, **data: _Convert) -> Callable[..., Any]:
    def call(self: AdaptedGroup, *args: Any, **keywords: Any) -> Any:
        values = [*args[: len(data)], *(_take(keywords, name) for name in list(data)[len(args) :])]
        values = [convert(value) for convert, value in zip(data.values(), values, strict=True)]
        opts = _options((*options, "timeout"), args[len(data) :], keywords)
        if values and any(tensor.is_meta for tensor in _list(values[0]) if type(tensor) is Tensor):
            return self.backend.nothing()
        return getattr(self.backend, method)(*values, opts)

    return call


@untraced
class AdaptedGroup(BaseGroup):
    """torch calls these methods by name, from Python and from C++."""

    def __init__(self, backend: Backend, store: Any) -> None:
        super().__init__(backend.world.rank, backend.world.size)  # type: ignore[call-arg, arg-type, unused-ignore]
        self.backend = backend
        self._store = store
        self._name = self._description = ""
        if PYTHON_BACKENDS:
            self._register()
        # These have one form.
        self.send, self.recv = backend.send, backend.recv  # type: ignore[method-assign, unused-ignore]
        self.recv_anysource = backend.recv_anysource  # type: ignore[method-assign, unused-ignore]

    barrier = _collective("barrier")
    broadcast = _collective("broadcast", "root", tensor=_list)
    allreduce = _collective("allreduce", "op", tensor=_list)
    allreduce_coalesced = _collective("allreduce_coalesced", "op", tensor=_list)
    reduce = _collective("reduce", "root", "op", tensor=_list)
    gather = _collective("gather", "root", output=_lists, input=_list)
    scatter = _collective("scatter", "root", output=_list, input=_lists)
    allgather = _collective("allgather", output=_lists, input=_list)
    allgather_coalesced = _collective("allgather_coalesced", output=_same, input=_list)
    reduce_scatter = _collective("reduce_scatter", "op", output=_list, input=_lists)
    alltoall = _collective("alltoall", output=_list, input=_list)
    # The second name of each is the one before torch 2.13.
    all_gather_single = _allgather_base = _collective(
        "all_gather_single", output=_same, input=_same
    )
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _collective(
        "all_gather_single_coalesced", output=_list, input=_list
    )
    reduce_scatter_single = _reduce_scatter_base = _collective(
        "reduce_scatter_single", output=_same, input=_same
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _collective(
        "reduce_scatter_single_coalesced", output=_list, input=_list
    )
    all_to_all_single = alltoall_base = _collective(
        "all_to_all_single", output=_same, input=_same, output_split=_sizes, input_split=_sizes
    )
    gather_single = _collective("gather_single", "root", output=_same, input=_same)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        self.backend.monitored_barrier(CallOptions(timeout=timeout), wait_all_ranks)

    def _start_coalescing(self, device_type: torch.device) -> None:
        self.backend.start_coalescing()

    def _end_coalescing(self, device_type: torch.device) -> dist.Work:
        return self.backend.end_coalescing()

    def _get_sequence_number_for_group(self) -> int:
        return self.backend._get_sequence_number_for_group()

    def set_timeout(self, timeout: timedelta) -> None:
        self.backend.set_timeout(timeout)

    def shutdown(self) -> None:
        self._store = None  # On rank 0 it holds the port.
        self.backend.shutdown()

    def abort(self) -> None:
        self._store = None
        self.backend.abort()

    def split_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported("split_group with this torch; use new_group")

    def merge_remote_group(self, *args: Any, **kwargs: Any) -> NoReturn:
        unsupported("merge_remote_group")

    # A ProcessGroup keeps these in its backends.

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def get_group_store(self) -> Any:
        return self._store

    def _get_backend(self, device: torch.device) -> Any:
        return self.backend

    @property
    def _device_types(self) -> list[torch.device]:
        return list(DEVICES)
