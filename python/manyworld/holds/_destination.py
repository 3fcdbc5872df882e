"""Refuses pools that pulls cannot write: read-only ones, and ones that overlap.

The library checks the blocks of one receive only, so it cannot see that two pulls would collide.
"""

from __future__ import annotations

import math
from collections import Counter
from itertools import combinations
from typing import Any, NamedTuple

from ..errors import InvalidArgumentError

#: Ordinary strides need a few. Contrived ones that need more are left to each pull's own check.
_MAX_SEARCH_STEPS = 10_000


class _Memory(NamedTuple):
    """The bytes at `first` plus, for each (stride, most), from 0 to `most` times that stride."""

    first: int
    steps: list[tuple[int, int]]


def _memory_of(pool: Any, name: str) -> _Memory | None:
    """None if it is empty, or its library does not tell."""
    if hasattr(pool, "data_ptr"):
        first, item = pool.data_ptr(), pool.element_size()
        strides = [stride * item for stride in pool.stride()]
    else:
        try:
            array = getattr(pool, "__cuda_array_interface__", None) or pool.__array_interface__
        except (AttributeError, TypeError):
            return None
        (first, read_only), item = array["data"], int(array["typestr"][2:])
        if read_only:
            raise InvalidArgumentError(f"{name} is read-only, but pulls would write to it")
        packed = [item * math.prod(pool.shape[dim + 1 :]) for dim in range(len(pool.shape))]
        strides = array.get("strides") or packed
    if 0 in pool.shape:
        return None
    steps = [(s, size - 1) for s, size in zip((*strides, 1), (*pool.shape, item), strict=True)]
    first += sum(stride * most for stride, most in steps if stride < 0)
    return _Memory(first, [(abs(stride), most) for stride, most in steps if most])


def _meet(one: _Memory, other: _Memory) -> bool:
    """Whether steps up from one's first byte and down from the other's last can meet."""
    limits: Counter[int] = Counter()
    for stride, most in one.steps + other.steps:
        limits[stride] += most
    steps = sorted((step for step in limits.items() if step[0]), reverse=True)
    reach = sum(stride * most for stride, most in steps)
    gaps = {other.first + sum(stride * most for stride, most in other.steps) - one.first}
    for stride, most in steps:
        reach -= stride * most
        # The counts of this stride that leave a gap which the smaller strides could close.
        counts = {
            gap: range(max(0, -((reach - gap) // stride)), min(most, gap // stride) + 1)
            for gap in gaps
        }
        if sum(map(len, counts.values())) > _MAX_SEARCH_STEPS:
            return False
        gaps = {gap - count * stride for gap in gaps for count in counts[gap]}
    return 0 in gaps


def _meets_itself(memory: _Memory) -> bool:
    """Two places differ first in some dimension. Compares its slice 0 with its other slices."""
    for dim, (stride, most) in enumerate(memory.steps):
        inner = memory.steps[dim + 1 :]
        others = _Memory(memory.first + stride, [(stride, most - 1), *inner])
        if _meet(_Memory(memory.first, inner), others):
            return True
    return False


def check_destination(pools: list[Any]) -> None:
    known = {}
    for number, pool in enumerate(pools):
        name = f"pools[{number}]"
        if memory := _memory_of(pool, name):
            if _meets_itself(memory):
                raise InvalidArgumentError(f"some elements of {name} overlap in memory")
            known[name] = memory
    for one, other in combinations(known, 2):
        if _meet(known[one], known[other]):
            raise InvalidArgumentError(f"{one} and {other} overlap in memory")
