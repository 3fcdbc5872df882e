"""Finds torch tensors that share memory, and makes them safe for a coalesced collective.

The library checks the tensors of one collective against each other. A coalesced call runs as
several collectives in turn, so one of them could overwrite what the next has yet to read.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from types import SimpleNamespace

import numpy
import torch
from torch import Tensor


def _span(tensor: Tensor) -> int:
    """How many elements lie from the tensor's first to its last, gaps included."""
    return 1 + sum((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _bounds(tensor: Tensor) -> tuple[int, int]:
    start = tensor.data_ptr()
    length = tensor.numel() if tensor.is_contiguous() else _span(tensor)
    return start, start + length * tensor.element_size()


def _addresses(tensor: Tensor) -> numpy.ndarray:
    """An array at the tensor's addresses, for NumPy to compare. It may not be read."""
    width = tensor.element_size()
    interface = {
        "version": 3,
        "typestr": f"|V{width}",
        "shape": tuple(tensor.shape),
        "strides": tuple(step * width for step in tensor.stride()),
        "data": (tensor.data_ptr(), True),
    }
    return numpy.asarray(SimpleNamespace(__array_interface__=interface))


def _unwrapped(tensors: Sequence[Tensor]) -> list[Tensor]:
    """The result of a functional collective has no address until it has been waited for."""
    return [t.trigger_wait() if hasattr(t, "trigger_wait") else t for t in tensors]


def _has_memory(tensor: Tensor) -> bool:
    """The others are empty, or the collective refuses them with the reason."""
    dense = tensor.layout is torch.strided and not tensor.is_nested
    return dense and tensor.numel() != 0 and tensor.data_ptr() != 0


def _overlapping_pairs(tensors: Sequence[Tensor]) -> Iterator[tuple[int, int]]:
    """The indices of every two tensors that have a byte in common, the lower index first."""
    bounds = sorted((*_bounds(t), index) for index, t in enumerate(tensors) if _has_memory(t))
    reaching: list[tuple[int, int]] = []
    for start, end, index in bounds:
        reaching = [(other_end, other) for other_end, other in reaching if other_end > start]
        for _, other in reaching:
            # Interleaved views, such as two columns of a matrix, have none.
            if numpy.shares_memory(_addresses(tensors[index]), _addresses(tensors[other])):
                yield min(index, other), max(index, other)
        reaching.append((end, index))


def _covers(outer: Tensor, inner: Tensor) -> bool:
    """Whether every element of `inner` is certain to be an element of `outer`."""
    (start, end), (inner_start, inner_end) = _bounds(outer), _bounds(inner)
    if outer.dtype != inner.dtype or inner_start < start or inner_end > end:
        return False
    without_gaps = _span(outer) == outer.numel()
    same_view = (start, outer.shape, outer.stride()) == (inner_start, inner.shape, inner.stride())
    return without_gaps or same_view


def overlaps_itself(tensor: Tensor) -> bool:
    """Whether two of its elements have one address, as after `expand` or `unfold`."""
    if tensor.is_contiguous():
        return False
    reach = 1
    for step, count in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if count > 1 and step < reach:
            if step == 0:
                return True
            offsets = torch.arange(_span(tensor), device="cpu")
            elements = offsets.as_strided(tensor.shape, tensor.stride())
            return len(numpy.unique(elements.numpy())) < tensor.numel()
        reach += (count - 1) * step
    return False


def reduce_each_element_once(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Puts a copy in place of each tensor that gets its result as a part of another one.

    Leaving it out would not do, since the other ranks' tensors need not share memory.
    """
    tensors = _unwrapped(tensors)
    pairs = list(_overlapping_pairs(tensors))
    covered = set()
    for first, second in pairs:
        if _covers(tensors[first], tensors[second]):
            covered.add(second)
        elif _covers(tensors[second], tensors[first]):
            covered.add(first)
    for first, second in pairs:
        if first not in covered and second not in covered:
            raise ValueError(f"tensors[{first}] and tensors[{second}] partly overlap in memory")
    return [t.detach().clone() if index in covered else t for index, t in enumerate(tensors)]


def protect_inputs(inputs: Sequence[Tensor], outputs: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Puts a copy in place of each input that an earlier collective of the call would overwrite.

    Collective i reads `inputs[i]` and writes `outputs[i]`. Raises ValueError if outputs overlap.
    """
    if len(inputs) < 2:
        return list(inputs)
    writers = [part for part, tensors in enumerate(outputs) for _ in tensors]
    written = [tensor for tensors in outputs for tensor in tensors]
    overwritten = set()
    for first, second in _overlapping_pairs(_unwrapped([*written, *inputs])):
        reader = second - len(written)
        if reader < 0:
            raise ValueError("some of the elements to be written overlap in memory")
        if first < len(written) and writers[first] < reader:
            overwritten.add(reader)
    return [t.detach().clone() if index in overwritten else t for index, t in enumerate(inputs)]
