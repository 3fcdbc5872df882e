"""The vocabulary of the API's arguments and events."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, Literal, NotRequired, Protocol, TypeAlias, TypedDict

if TYPE_CHECKING:
    from ._core import Blocks, Inbox, Peer, World
    from .errors import Error


class TensorLike(Protocol):
    """A torch tensor, a NumPy array, a received Tensor, or whatever else speaks DLPack."""

    def __dlpack_device__(self) -> tuple[Any, int]: ...


class _TorchDevice(Protocol):
    @property
    def type(self) -> str: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


@dataclass(frozen=True)
class TensorSpec:
    """A tensor without its memory, such as `TensorSpec((2, 3), "float32", "cuda:0")`."""

    shape: tuple[int, ...]
    dtype: str
    device: str


Tensors: TypeAlias = TensorLike | Sequence[TensorLike]
#: What `send` and `recv_into` take.
Payload: TypeAlias = "TensorLike | Blocks | Sequence[TensorLike | Blocks]"
#: In serving, tensors may have names.
NamedTensors: TypeAlias = Tensors | Mapping[str, TensorLike]
Seconds: TypeAlias = float | timedelta
#: A str is sent as UTF-8.
Metadata: TypeAlias = bytes | bytearray | memoryview | str
#: "cpu", "cuda:1", or a torch.device.
DeviceLike: TypeAlias = str | _TorchDevice
#: A cudaStream_t as a number, or a torch.cuda.Stream.
StreamLike: TypeAlias = int | _TorchStream
#: Makes the contiguous tensor that an incoming one is received into, on a worker thread.
Allocator: TypeAlias = Callable[[TensorSpec], TensorLike]
Backend: TypeAlias = Literal["auto", "tcp", "gloo", "nccl"]
Route: TypeAlias = Literal["shm", "tcp", "gloo", "nccl", "cuda_ipc"]
ReduceOp: TypeAlias = Literal[
    "sum", "product", "min", "max", "average", "bit_and", "bit_or", "bit_xor"
]
EventKind: TypeAlias = Literal["formed", "peer_joined", "peer_lost", "peer_left", "closed"]


@dataclass(frozen=True)
class Event:
    """A change in a world's membership."""

    kind: EventKind
    world: World
    #: The session, for the `peer_` kinds.
    peer: Peer | None
    #: Why, for `peer_lost`, `peer_left` and `closed`.
    error: Error | None


class WorldOptions(TypedDict, total=False):
    """The keywords of `join` and `accept`, named as in C++. None means the default."""

    backend: Backend | None
    timeout: Seconds | None
    inline_limit: int | None
    listen_address: str | None
    advertise_address: str | None
    shared_memory: bool | None
    socket_directory: str | None
    inbox: Inbox | None
    allocator: Allocator | None
    window: int | None
    max_pending_sends: int | None
    max_pending_receives: int | None
    prefetch_limit: int | None
    pool_limit: int | None
    transfer_timeout: Seconds | None
    device: DeviceLike | None
    connect_early: bool | None
    lookup: str | None
    network_interface: str | None
    max_message_bytes: int | None
    max_tensors: int | None
    max_dimensions: int | None
    max_metadata_bytes: int | None
    job: str | None
    fence_recorded_streams_only: bool | None
    nccl_message_max_ctas: int | None
    nccl_collective_max_ctas: int | None


class JoinOptions(TypedDict):
    """What `options_from_env` finds, for `manager.join(**options)`."""

    name: str
    rank: int
    size: int
    address: str
    lookup: NotRequired[str]
    listen_address: NotRequired[str]
    network_interface: NotRequired[str]
    job: NotRequired[str]


# By the names in torch.distributed.ReduceOp.
TORCH_OPERATORS: dict[str, ReduceOp] = {
    "SUM": "sum",
    "PRODUCT": "product",
    "MIN": "min",
    "MAX": "max",
    "AVG": "average",
    "BAND": "bit_and",
    "BOR": "bit_or",
    "BXOR": "bit_xor",
}
