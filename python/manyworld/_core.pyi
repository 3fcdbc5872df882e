"""The types of the extension module. Every call is thread-safe."""

from collections.abc import Callable, Coroutine, Generator, Iterable, Sequence
from os import PathLike
from typing import Any, Self, TypeVar, final

import numpy as np
import torch as _torch

from ._types import (
    Allocator,
    DeviceLike,
    Event,
    JoinOptions,
    Metadata,
    NamedTensors,
    Payload,
    ReduceOp,
    Seconds,
    StreamLike,
    TensorLike,
    Tensors,
)
from .errors import Error
from .serving import BatchHandler, Handler, Output, PoolStatus, ReplicaActivity
from .status import ManagerStatus, WorldStatus

_T_co = TypeVar("_T_co", covariant=True)

__version__: str
prometheus_content_type: str

@final
class Tensor:
    """Received memory. Each conversion shares it, and it can be sent on as it is."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> str:
        """Such as "float32", "bfloat16" or "bool"."""
    @property
    def device(self) -> str:
        """Such as "cpu" or "cuda:0"."""
    @property
    def nbytes(self) -> int: ...
    def numpy(self) -> np.ndarray[Any, Any]: ...
    def torch(self) -> _torch.Tensor: ...
    @property
    def __array_interface__(self) -> dict[str, Any]: ...
    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...

@final
class Blocks:
    """Scattered blocks of some pools: a source for `send`, and a destination for `recv_into`.

    It stands for one tensor for each pool, keeps the pools alive, and can be used many times.
    """

    @property
    def nbytes(self) -> int: ...

def blocks(pool: Tensors, index: Sequence[int] | TensorLike, dim: int = 0) -> Blocks:
    """Names `pool.index_select(dim, index)`, or that of each pool in a list, without a copy.

    InvalidArgumentError for a `dim` or an index out of range, which includes a negative index.
    """

class Message:
    """Zero or more tensors, a tag and metadata."""

    @property
    def tensors(self) -> list[Tensor]:
        """After `recv_into`, views of the buffers.

        One for blocks has their shape and can be sent on, but its conversions raise TypeError.
        """
    @property
    def tensor(self) -> Tensor:
        """The only tensor. ValueError if there are none or several."""
    @property
    def names(self) -> list[str]:
        """In serving, a name for each tensor, or none. A world's own messages have no names."""
    def __getitem__(self, name: str) -> Tensor:
        """The tensor of that name. KeyError says which names there are."""
    def __contains__(self, name: object) -> bool: ...
    @property
    def tag(self) -> int: ...
    @property
    def metadata(self) -> bytes: ...
    @property
    def sender(self) -> Peer:
        """A reply through it cannot reach the sender's replacement."""

@final
class Request(Message):
    """What a handler is given: the caller's message, or the previous stage's output."""

    @property
    def params(self) -> Any:
        """The caller's JSON values, the same at every stage. An empty dict if it gave none."""
    @property
    def id(self) -> int:
        """The same at every stage and in every attempt."""
    @property
    def attempt(self) -> int:
        """1, and one more each time that it is sent again."""
    @property
    def deadline(self) -> float | None:
        """The `time.monotonic()` at which the caller's `timeout` passes."""
    @property
    def cancelled(self) -> bool:
        """Whether the answer is no longer wanted. It can turn true while the handler runs."""
    @property
    def state(self) -> dict[Any, Any]:
        """What this replica keeps for the conversation. Outside one, it is this request's alone."""
    @property
    def replaying(self) -> bool:
        """It repeats a step that has succeeded, to rebuild `state`. The caller gets no output."""
    @property
    def delivered(self) -> list[Message]:
        """The outputs that the caller already has, when a generation resumes after a loss."""

@final
class Work(Coroutine[Any, None, _T_co]):
    """One operation. Wait for it, await it, or give it a callback.

    Dropping it cancels a receive, and puts the message of a `recv` or `recv_any` back. A send or a
    collective goes on.
    """

    def wait(self) -> _T_co:
        """Blocks without the GIL, and returns the result or raises the error, each time."""
    def wait_for(self, timeout: Seconds) -> bool:
        """Whether it ended within `timeout`. This cancels nothing."""
    def done(self) -> bool: ...
    def cancel(self) -> None:
        """Before the match, ends it with CancelledError. After it, the real result stands."""
    def detach(self) -> None:
        """Lets it run, and throws its result away."""
    def add_done_callback(self, callback: Callable[[Self], object]) -> None:
        """Calls `callback(work)` on the world's callback thread once it has ended.

        The work need not be kept. A callback that is added after others have run is called at once.
        """
    def __await__(self) -> Generator[Any, None, _T_co]:
        """Cancelling the task cancels the operation, and loses no message."""
    # With these three it is a coroutine, which `asyncio.create_task` takes. They are for asyncio.
    def send(self, value: None, /) -> Any: ...
    def throw(self, error: BaseException, /) -> Any: ...  # type: ignore[override]
    def close(self) -> None: ...
    def _add_wake_up(self, wake: Callable[[], object]) -> None: ...
    def _give_up(self) -> bool: ...
    def __class_getitem__(cls, result: Any, /) -> Any: ...

@final
class Peer:
    """One session with another member. Nothing sent through it reaches a replacement."""

    def send(
        self,
        tensors: Payload,
        *,
        tag: int = 0,
        metadata: Metadata = b"",
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
        borrow: bool = False,
    ) -> Work[None]: ...
    def recv(
        self,
        *,
        tag: int | None = 0,
        timeout: Seconds | None = None,
        allocator: Allocator | None = None,
    ) -> Work[Message]: ...
    def recv_into(
        self,
        buffers: Payload,
        *,
        tag: int | None = 0,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[Message]: ...
    def discard(self, tag: int) -> int: ...
    def evict(self, reason: str = "") -> None: ...
    @property
    def rank(self) -> int: ...
    @property
    def world_name(self) -> str: ...
    @property
    def incarnation(self) -> int: ...
    @property
    def pid(self) -> int: ...
    @property
    def connected(self) -> bool: ...

@final
class Inbox:
    """A fair queue over the messages of many worlds."""

    def recv_any(self, *, timeout: Seconds | None = None) -> Work[Message]:
        """The next message of any tag. A loss is one error, and the next call serves the others."""
    def close(self) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class Acceptor:
    """One call of `WorldManager.accept`."""

    @property
    def address(self) -> str: ...
    def close(self) -> None:
        """Stops accepting new worlds. Those already accepted go on."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

@final
class World:
    """This process's membership of one group of ranks. Leaving its `with` block leaves it."""

    @property
    def name(self) -> str: ...
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def address(self) -> str:
        """What members dial, with the real port if rank 0 asked for port 0."""
    def wait_ready(self, *, timeout: Seconds | None = None) -> Work[None]: ...
    def wait_connected(self, rank: int, *, timeout: Seconds | None = None) -> Work[None]: ...
    def send(
        self,
        tensors: Payload,
        dst: int,
        *,
        tag: int = 0,
        metadata: Metadata = b"",
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
        borrow: bool = False,
    ) -> Work[None]:
        """Sends one tensor, or a list of them, as one message.

        Leave them unchanged while you hold the unfinished Work. Dropping it copies them, unless
        `borrow` is true.
        """
    def recv(
        self,
        src: int,
        *,
        tag: int | None = 0,
        timeout: Seconds | None = None,
        allocator: Allocator | None = None,
    ) -> Work[Message]:
        """Receives into new tensors. The tag None matches any."""
    def recv_into(
        self,
        buffers: Payload,
        src: int,
        *,
        tag: int | None = 0,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[Message]:
        """If the buffers do not fit, it fails with MismatchError and the message stays queued."""
    def discard(self, src: int, tag: int) -> int: ...
    def barrier(self, *, timeout: Seconds | None = None) -> Work[None]: ...
    def broadcast(
        self,
        tensor: TensorLike,
        root: int,
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def reduce(
        self,
        tensor: TensorLike,
        root: int,
        op: ReduceOp = "sum",
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def all_reduce(
        self,
        tensor: TensorLike,
        op: ReduceOp = "sum",
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def gather(
        self,
        input: TensorLike,
        outputs: Sequence[TensorLike] | None,
        root: int,
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def all_gather(
        self,
        input: TensorLike,
        outputs: Sequence[TensorLike],
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def scatter(
        self,
        inputs: Sequence[TensorLike] | None,
        output: TensorLike,
        root: int,
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def reduce_scatter(
        self,
        inputs: Sequence[TensorLike],
        output: TensorLike,
        op: ReduceOp = "sum",
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def all_to_all(
        self,
        inputs: Sequence[TensorLike],
        outputs: Sequence[TensorLike],
        *,
        timeout: Seconds | None = None,
        stream: StreamLike | None = None,
    ) -> Work[None]: ...
    def regroup(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Makes collectives work again, once the world is whole and every rank has called it."""
    def shrink(
        self,
        *,
        timeout: Seconds | None = None,
        min_size: int | None = None,
        exclude: Iterable[int] = (),
    ) -> Work[World]:
        """Gives every survivor the same new world of the ranks that are left, renumbered in order.

        By default it needs a majority of the original world. Ranks in `exclude` do not call it.
        """
    @property
    def parent_ranks(self) -> list[int]:
        """For each rank of a shrunk world, its rank in the world that `shrink` was called on."""
    def peer(self, rank: int) -> Peer | None:
        """The current session with `rank`."""
    def evict(self, rank: int, reason: str = "") -> None: ...
    def leave(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Finishes pending sends, for as long as the peers take data, and says goodbye.

        It fails with `TimeoutError` if something was cut off, but has left all the same.
        """
    def status(self) -> WorldStatus: ...
    async def __aenter__(self) -> Self: ...
    async def __aexit__(self, *exception: object) -> None: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *exception: object) -> None: ...

# The classes of manyworld.serving wrap the next five.

@final
class Generation:
    def next(self) -> Message | None: ...
    def try_next(self) -> Message | None: ...
    def wait_next(self) -> Work[None]: ...
    def ended(self) -> bool: ...
    def cancel(self) -> None: ...

@final
class Conversation:
    def submit(
        self,
        tensors: NamedTensors,
        params: object,
        tag: int,
        metadata: Metadata,
        timeout: Seconds | None,
        retry: bool,
        stream: StreamLike | None,
    ) -> Work[Message]: ...
    def close(self) -> None: ...

@final
class Pool:
    def __init__(
        self,
        own: dict[str, Any],
        world: dict[str, Any],
        log: Callable[[int, str], object],
        manager: dict[str, Any],
        /,
    ) -> None: ...
    def submit(
        self,
        tensors: NamedTensors,
        params: object,
        tag: int,
        metadata: Metadata,
        timeout: Seconds | None,
        retry: bool,
        stream: StreamLike | None,
        model: str,
        borrow: bool,
    ) -> Work[Message]: ...
    def generate(
        self,
        tensors: NamedTensors,
        params: object,
        tag: int,
        metadata: Metadata,
        timeout: Seconds | None,
        retry: bool,
        stream: StreamLike | None,
        model: str,
        max_unread: int,
        max_delivered_bytes: int,
    ) -> Generation: ...
    def conversation(
        self,
        model: str,
        replay: bool,
        max_replay_bytes: int,
        compact: Callable[[list[Request]], Output] | None,
    ) -> Conversation: ...
    def wait_ready(self, model: str | None, timeout: Seconds | None) -> Work[None]: ...
    def wait_for_room(self, timeout: Seconds | None) -> Work[None]: ...
    def drain(self, timeout: Seconds | None) -> Work[None]: ...
    def status(self) -> PoolStatus: ...
    def metrics(self) -> str: ...
    def address(self) -> str: ...
    def http_address(self) -> str: ...
    def begin_close(self, timeout: Seconds | None) -> Work[None]: ...
    def close(self, timeout: Seconds | None) -> None: ...

@final
class Call:
    def reply(self, output: Output) -> None: ...
    def yield_(self, output: Output) -> None: ...
    def finish(self) -> None: ...
    def fail(self, exception: BaseException) -> None: ...
    def wait_for_reader(self) -> Work[None]: ...
    def on_cancelled(self, callback: Callable[[], object]) -> None: ...

@final
class Replica:
    def __init__(
        self,
        own: dict[str, Any],
        world: dict[str, Any],
        log: Callable[[int, str], object],
        manager: dict[str, Any],
        /,
    ) -> None: ...
    def run(
        self, handler: Handler, report: Callable[[BaseException], object], borrow: bool
    ) -> None: ...
    def run_batches(
        self,
        handler: BatchHandler,
        report: Callable[[BaseException], object],
        max_batch: int,
        max_wait: Seconds,
        borrow: bool,
    ) -> None: ...
    def run_async(
        self, start: Callable[[Request, Call], object], concurrency: int, borrow: bool
    ) -> None: ...
    def capture(self, output: Output) -> Message: ...
    def status(self) -> ReplicaActivity: ...
    def metrics(self) -> str: ...
    def http_address(self) -> str: ...
    def drain(self) -> None: ...
    def close(self) -> None: ...

@final
class Manager:
    """What `WorldManager` wraps."""

    def __init__(
        self,
        on_event: Callable[[Event], object] | None,
        log: Callable[[str, str], object],
        options: dict[str, Any],
    ) -> None: ...
    def join(self, options: dict[str, Any]) -> World: ...
    def accept(
        self, pattern: str, size: int, address: str, max_worlds: int, options: dict[str, Any]
    ) -> Acceptor: ...
    def find(self, name: str) -> World | None: ...
    def inbox(self) -> Inbox: ...
    def make_inbox(self) -> Inbox: ...
    def status(self) -> ManagerStatus: ...
    def metrics(self) -> str: ...
    def close(self, timeout: Seconds | None, log_error: Callable[[Error], object]) -> None: ...

def options_from_env(
    init_method: str | None = None,
    *,
    rank: int | None = None,
    size: int | None = None,
    name: str = "default",
    address: str = "",
) -> JoinOptions:
    """Reads `env://`, `tcp://HOST:PORT` or `file://PATH`, and the launcher's variables."""

def local_rank_from_env() -> int | None:
    """This process's rank on its machine, if a launcher has set one."""

def fetch_status(
    address: str,
    *,
    token: str | bytes | None = None,
    token_file: str | PathLike[str] | None = None,
    timeout: Seconds = 5.0,
    socket_directory: str | PathLike[str] | None = None,
) -> ManagerStatus:
    """Asks the manager that listens at `address`."""

def fetch_metrics(
    address: str,
    *,
    token: str | bytes | None = None,
    token_file: str | PathLike[str] | None = None,
    timeout: Seconds = 5.0,
    socket_directory: str | PathLike[str] | None = None,
) -> str:
    """As `fetch_status`, in Prometheus's text format."""

def record_stream(tensor: TensorLike, stream: StreamLike | None = None) -> None:
    """Keeps a received tensor's memory, once it is dropped, until `stream` is done with it.

    Only a world with `fence_recorded_streams_only` needs it. None means torch's current stream.
    """

def gpu_count() -> int:
    """The number of CUDA devices. UnavailableError says why there are none."""

def warm_up(device: DeviceLike) -> None:
    """Loads CUDA and NCCL now, so that a later `join` is quick."""

class _GpuPause:
    def end(self) -> None: ...

def _pause_gpu(device: DeviceLike, timeout: Seconds | None) -> _GpuPause: ...

class _StoreRejoiner:
    def __init__(self, host: str, port: int, arrival_key: str, flags: list[str], /) -> None: ...
    def add_flag(self, key: str, /) -> None: ...
    def stop(self) -> None: ...

def _prefer_nccl_file(path: bytes) -> None: ...
def _shut_out_threads() -> None: ...
def _forget_threads() -> None: ...
def _know_torch(
    tensor_type: type,
    to_dlpack: Callable[[Any], Any],
    is_neg: Callable[[Any], bool],
    detach: Callable[[Any], Any],
) -> None: ...
