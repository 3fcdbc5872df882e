"""One side's tensors: which blocks they have, and the layout that both sides must share."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, SupportsIndex

from .. import _tensors
from .._core import Blocks, blocks
from .._types import Tensors
from ..errors import InvalidArgumentError
from ._common import integer
from ._destination import check_destination
from ._wire import VERSION


def _runs(values: Iterable[str]) -> str:
    """Such as "a in 29 tensors, b in 1". It is short for any number of equal layers."""
    runs = [(value, len(list(same))) for value, same in groupby(values)]
    if len(runs) == 1:
        return runs[0][0]
    return ", ".join(f"{value} in {count}" for value, count in runs)


def _canonical(value: object, name: str) -> object:
    """Equal JSON values come out alike: 1.0 as 1, a tuple as a list, and a dict sorted."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return int(value) if value.is_integer() else value
    if isinstance(value, list | tuple):
        return [_canonical(each, name) for each in value]
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _canonical(value[key], f"{name}[{key!r}]") for key in sorted(value)}
    raise TypeError(
        f"{name} has {value!r:.80}, which is not JSON; give strings, finite numbers, booleans, "
        "None, lists, and dicts whose keys are strings"
    )


def _layout_texts(layout: Mapping[str, object] | None) -> dict[str, str]:
    """Each value's JSON. A long one ends in its hash, so that an ask stays small."""
    values = _canonical({} if layout is None else layout, "layout")
    if not isinstance(values, dict):
        raise TypeError(f"layout must be a dict, not {type(layout).__name__}")
    texts = {repr(name): json.dumps(value) for name, value in values.items()}
    for name, text in texts.items():
        if len(text) > 200:
            texts[name] = f"{text[:120]}... (SHA-256 {hashlib.sha256(text.encode()).hexdigest()})"
    return texts


def _shown(value: object) -> str:
    if value is None:
        return "missing"
    return (value if isinstance(value, str) and value.isprintable() else repr(value))[:200]


class Pools:
    def __init__(self, pools: Tensors, dim: int, layout: Mapping[str, object] | None) -> None:
        self._tensors: list[Any] = list(pools) if isinstance(pools, Sequence) else [pools]
        self._dim = dim
        if not self._tensors:
            raise InvalidArgumentError("pools is empty")
        self.select([0])  # It refuses what is not a tensor, or lacks `dim`.
        self.block_count: int = min(tensor.shape[dim] for tensor in self._tensors)
        own = {
            "the protocol": VERSION,
            "the number of tensors": str(len(self._tensors)),
            "the dtype": _runs(str(each.dtype).removeprefix("torch.") for each in self._tensors),
            "the shape": _runs(self._shape_of(each) for each in self._tensors),
        }
        self.layout = _layout_texts(layout) | own

    def check_destination(self) -> None:
        check_destination(self._tensors)

    def _shape_of(self, tensor: Any) -> str:
        sizes = [str(size) for size in tensor.shape]
        sizes[self._dim] = "blocks"
        return f"[{', '.join(sizes)}]"

    def checked(self, index: Iterable[SupportsIndex]) -> list[int]:
        """A copy of `index`, if it names at least one block and only blocks that exist."""
        listed = index.tolist() if hasattr(index, "tolist") else index
        numbers = [n if type(n) is int else integer(n, "each entry of index") for n in listed]
        if not numbers:
            raise InvalidArgumentError("index is empty")
        for number in (min(numbers), max(numbers)):
            if not 0 <= number < self.block_count:
                raise InvalidArgumentError(
                    f"index has {number}, but the blocks are 0 to {self.block_count - 1}"
                )
        return numbers

    def select(self, index: list[int]) -> Blocks:
        return blocks(self._tensors, index, dim=self._dim)

    def current_stream(self) -> int | None:
        """This thread's CUDA stream, for an operation that another thread may post."""
        device = str(getattr(self._tensors[0], "device", "cpu"))
        kind, _, gpu = device.partition(":")
        return _tensors.current_stream(int(gpu or 0)) if kind == "cuda" else None

    def difference(self, theirs: Mapping[str, object]) -> str:
        """For the producer: how a consumer's layout differs. Empty if it does not."""
        return "; ".join(
            f"{name:.80} is {_shown(self.layout.get(name))} at the producer "
            f"and {_shown(theirs.get(name))} at the consumer"
            for name in {**self.layout, **theirs}
            if self.layout.get(name) != theirs.get(name)
        )[:4096]
