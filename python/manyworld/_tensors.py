"""What the extension leaves to Python about tensors: whatever is not a plain torch CPU tensor.

torch is looked up and never imported: a program that has not imported it has no torch tensors.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

from . import _core
from ._types import Allocator, TensorSpec

_DLPACK_CUDA = (2, 13)
_DLPACK_DEFAULT_STREAM = 1
# torch hands out the 32 streams of each priority in turn, and programs use 0 and -1.
_RARELY_USED_PRIORITY = -3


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
    if tensor.is_cuda and stream is None:
        stream = current_stream(tensor.device.index)
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        # These wrap other tensors. One that stands for a pending collective can be waited for.
        if not hasattr(tensor, "trigger_wait"):
            raise TypeError(f"{name} is a {type(tensor).__name__}, which has no memory of its own")
        with _on_stream(torch, tensor, stream):
            tensor = tensor.trigger_wait()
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


def current_streams() -> tuple[object, ...]:
    """The calling thread's torch stream on each GPU."""
    cuda = _torch_cuda()
    return tuple(map(cuda.current_stream, range(cuda.device_count()))) if cuda else ()


@cache
def _allocation_stream(cuda: Any, device: str) -> Any:
    return cuda.Stream(device, priority=_RARELY_USED_PRIORITY)


@contextlib.contextmanager
def _on_idle_stream(device: str) -> Iterator[None]:
    """torch hands out a freed block at once within its stream, while kernels may still use it.

    No kernel of the program's is in this stream, so the wait at the end is for the allocator's own.
    """
    with contextlib.ExitStack() as stack:
        if cuda := _torch_cuda():
            # Without the first, leaving the second would open a context on GPU 0.
            stack.enter_context(cuda.device(device))
            stack.enter_context(cuda.stream(_allocation_stream(cuda, device)))
        yield
        if cuda := _torch_cuda():  # The allocator may have been the first to use it.
            cuda.current_stream(device).synchronize()


def allocate(
    allocator: Allocator, streams: Sequence[object], shape: tuple[int, ...], dtype: str, device: str
) -> tuple[object, bool]:
    """Calls `allocator` for a receiver that had the `current_streams`.

    Returns its result, and whether that is a CUDA tensor of torch's, which `hand_out` is for.
    """
    spec = TensorSpec(shape, dtype, device)
    if device == "cpu":
        return allocator(spec), False
    with _on_idle_stream(device):
        made: Any = allocator(spec)
    torch = sys.modules.get("torch")
    if torch is None or not isinstance(made, torch.Tensor) or not made.is_cuda:
        return made, False
    made.record_stream(torch.cuda.default_stream(made.device))
    if streams:
        made.record_stream(streams[made.device.index])
    return made.detach(), True


def hand_out(allocated: Any) -> object:
    """An alias of what `allocate` made, whose memory is not reused under the current stream.

    torch ignores `record_stream` for a tensor that has come through DLPack, but not for this one.
    """
    allocated.record_stream(_torch_cuda().current_stream(allocated.device))
    return allocated.detach()


def to_numpy(tensor: _core.Tensor) -> object:
    import numpy

    return numpy.asarray(tensor)


def to_torch(capsule: Any) -> object:
    from torch.utils.dlpack import from_dlpack

    return from_dlpack(capsule)
