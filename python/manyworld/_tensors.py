"""What the extension leaves to Python about tensors: whatever is not a plain torch CPU tensor.

torch is looked up and never imported: a program that has not imported it has no torch tensors.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

from . import _core
from ._types import Allocator, TensorSpec

_DLPACK_CUDA = (2, 13)
_DLPACK_DEFAULT_STREAM = 1


def is_list(value: object) -> bool:
    return isinstance(value, Sequence) and not isinstance(
        value, str | bytes | bytearray | memoryview
    )


def _torch_cuda() -> Any:
    cuda = getattr(sys.modules.get("torch"), "cuda", None)
    return cuda if cuda is not None and cuda.is_initialized() else None


def current_gpu() -> int:
    return int(cuda.current_device()) if (cuda := _torch_cuda()) else 0


def current_stream(gpu: int) -> int:
    return int(cuda.current_stream(gpu).cuda_stream) if (cuda := _torch_cuda()) else 0


def export(
    value: Any, name: str, written: bool, stream: int | None, shared: bool
) -> tuple[object, int | None]:
    """A DLPack capsule of the argument `name`, and the CUDA stream that orders its memory.

    It can be of a copy, unless the argument is to be `written`, or `shared` for later use.
    """
    if isinstance(value, _core.Blocks):
        raise TypeError(f"{name} is a Blocks, which only send and recv_into take")
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(value, torch.Tensor):
        return _export_torch(torch, value, name, _purpose(written, shared), stream)
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return _export_numpy(value, name, written, _purpose(written, shared)), stream
    if not hasattr(value, "__dlpack__") or not hasattr(value, "__dlpack_device__"):
        raise TypeError(
            f"{name} must be a torch tensor, a NumPy array or another DLPack tensor, "
            f"not {type(value).__name__}"
        )
    try:
        kind, index = value.__dlpack_device__()
        if kind not in _DLPACK_CUDA:
            return _capsule(value), stream
        stream = current_stream(index) if stream is None else stream
        return _capsule(value, stream=stream or _DLPACK_DEFAULT_STREAM), stream
    except BufferError as error:
        raise ValueError(f"{name} cannot be used: {error}") from error


def _purpose(written: bool, shared: bool) -> str:
    """What a copy of an argument would be no good for. Empty if a copy will do."""
    return "written to" if written else "a pool of blocks" if shared else ""


def _capsule(value: Any, **options: int) -> object:
    try:
        return value.__dlpack__(max_version=(1, 1), **options)
    except TypeError:  # It predates DLPack 1.
        return value.__dlpack__(**options)


def _export_numpy(array: Any, name: str, written: bool, purpose: str) -> object:
    if hasattr(array, "mask"):
        raise TypeError(f"{name} is a masked array, and would lose its mask")
    if written and not array.flags.writeable:
        raise ValueError(f"{name} is read-only, but would be written to")
    with contextlib.suppress(BufferError):
        if array.flags.aligned:
            return _capsule(array)
    try:
        copy = _capsule(array.astype(array.dtype.newbyteorder("="), order="C"))
    except (BufferError, TypeError):
        raise TypeError(f"{name} has the dtype {array.dtype}, which DLPack lacks") from None
    if purpose:
        raise ValueError(f"{name} is byte-swapped or misaligned, so it cannot be {purpose}")
    return copy


@cache
def _torch_exporter(torch: Any) -> Any:
    # Tensor.__dlpack__ is Python code that takes longer than a whole small message.
    to_dlpack = torch.utils.dlpack.to_dlpack
    _core._know_torch(torch.Tensor, to_dlpack, torch.Tensor.is_neg, torch.Tensor.detach)
    return to_dlpack


def _export_torch(
    torch: Any, tensor: Any, name: str, purpose: str, stream: int | None
) -> tuple[object, int | None]:
    if tensor.is_nested or tensor.layout != torch.strided:
        kind = "nested" if tensor.is_nested else str(tensor.layout).removeprefix("torch.")
        raise ValueError(f"{name} is a {kind} tensor, and only dense ones can be used")
    if not (tensor.is_cpu or tensor.is_cuda):
        raise ValueError(f"{name} is on the device {tensor.device}, not the CPU or a CUDA device")
    if tensor.is_quantized:
        raise ValueError(f"{name} is quantized; use its int_repr() or dequantize()")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # These wrap other tensors. One that stands for a pending collective can be waited for.
        if not hasattr(tensor, "trigger_wait"):
            raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory of its own")
        tensor = tensor.trigger_wait()
    if tensor.is_cuda and stream is None:
        stream = current_stream(tensor.device.index)
    if tensor.is_conj() or tensor.is_neg():
        if purpose:
            raise ValueError(f"{name} is a conjugated or negated view, so it cannot be {purpose}")
        with _on_stream(torch, tensor, stream):
            tensor = tensor.detach().resolve_conj().resolve_neg()
    try:
        return _torch_exporter(torch)(tensor.detach()), stream
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from error


def _on_stream(torch: Any, tensor: Any, stream: int | None) -> Any:
    if not tensor.is_cuda or stream == current_stream(tensor.device.index):
        return contextlib.nullcontext()
    if not stream:
        return torch.cuda.stream(torch.cuda.default_stream(tensor.device))
    return torch.cuda.stream(torch.cuda.ExternalStream(stream, tensor.device))


def allocate(allocator: Allocator, shape: tuple[int, ...], dtype: str, device: str) -> object:
    made = allocator(TensorSpec(shape, dtype, device))
    if device != "cpu" and (cuda := _torch_cuda()):
        # torch hands out memory that kernels in the stream may still be using.
        cuda.current_stream(device).synchronize()
    return made


def to_numpy(tensor: _core.Tensor) -> object:
    import numpy

    return numpy.asarray(tensor)


def to_torch(capsule: Any) -> object:
    from torch.utils.dlpack import from_dlpack

    return from_dlpack(capsule)
