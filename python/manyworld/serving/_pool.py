"""Pool: the leader's side of serving."""

from __future__ import annotations

from collections.abc import Callable
from typing import Unpack

from .. import _core, _exit
from .._core import Message, Request, Work
from .._types import Metadata, NamedTensors, Seconds, StreamLike
from ..errors import Error
from ._conversation import Conversation
from ._generation import Generation
from ._handlers import Output
from ._member import Member, Options
from ._status import PoolStatus


class Pool(Member):
    """The leader of a pool of replicas, or with several stages of a pipeline.

    It accepts every replica that dials `address`. Every call is thread-safe.
    """

    _native: _core.Pool

    def __init__(
        self,
        address: str,
        *,
        stages: int = 1,
        max_in_flight: int = 4,
        max_queued: int = 1024,
        max_attempts: int = 3,
        handler_timeout: Seconds = 60.0,
        idle_timeout: Seconds = 600.0,
        max_generations: int = 16384,
        http: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        own = {
            "address": address,
            "stages": stages,
            "max_in_flight": max_in_flight,
            "max_queued": max_queued,
            "max_attempts": max_attempts,
            "handler_timeout": handler_timeout,
            "idle_timeout": idle_timeout,
            "max_generations": max_generations,
            "http": http,
        }
        self._native = _core.Pool(own, *self._sort(options))
        _exit.close_at_exit(self)

    @property
    def address(self) -> str:
        """What replicas dial, with the real port if port 0 was asked for."""
        return self._native.address()

    @property
    def http_address(self) -> str:
        """Where /metrics, /readyz and /livez are, with the real port. Empty without `http`."""
        return self._native.http_address()

    def submit(
        self,
        tensors: NamedTensors = (),
        *,
        params: object = None,
        model: str = "",
        tag: int = 0,
        metadata: Metadata = b"",
        timeout: Seconds | None = None,
        retry: bool = True,
        stream: StreamLike | None = None,
        borrow: bool = False,
    ) -> Work[Message]:
        """Ends exactly once, with the last stage's output or an error.

        `tensors` may be a dict by name. `params` are JSON values, which every stage gets.

        A loss sends the request again: unless `retry` is false, a handler may run twice for it.
        If the work is dropped the request goes on, and a failure is counted and logged.

        It copies the tensors, which may be changed as soon as it returns. For GPU tensors it first
        waits for the stream. With `borrow` it does neither, and they must stay unchanged until the
        request has ended.
        """
        return self._native.submit(
            tensors, params, tag, metadata, timeout, retry, stream, model, borrow
        )

    def generate(
        self,
        tensors: NamedTensors = (),
        *,
        params: object = None,
        model: str = "",
        tag: int = 0,
        metadata: Metadata = b"",
        timeout: Seconds | None = None,
        retry: bool = True,
        stream: StreamLike | None = None,
        max_unread: int = 16,
        max_delivered_bytes: int = 8 << 20,
    ) -> Generation:
        """As `submit`, for a last stage that yields. It is held back at `max_unread` outputs.

        A loss before the first output is retried. After it, a `resumable` replica of the same
        version continues, unless the outputs so far exceed `max_delivered_bytes`. Otherwise the
        reader gets PeerLostError.
        """
        request = (tensors, params, tag, metadata, timeout, retry, stream)
        return Generation(self._native.generate(*request, model, max_unread, max_delivered_bytes))

    def conversation(
        self,
        *,
        model: str = "",
        replay: bool = True,
        max_replay_bytes: int = 64 << 20,
        compact: Callable[[list[Request]], Output] | None = None,
    ) -> Conversation:
        """Opens a conversation, whose inputs are kept to rebuild its state after a loss.

        Without `replay`, or once they exceed `max_replay_bytes`, a loss or a failed step ends it
        with ConversationLostError.

        `compact` runs on a thread of the library's before a replay. It merges the inputs into one
        that builds the same state, which gets the last input's `params` and replaces them all.
        """
        return Conversation(self._native.conversation(model, replay, max_replay_bytes, compact))

    def wait_ready(self, *, model: str | None = None, timeout: Seconds | None = None) -> Work[None]:
        """Ends when replicas of all stages of `model`, or of any, are connected in a row."""
        return self._native.wait_ready(model, timeout)

    def wait_for_room(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Ends when the queue is not full."""
        return self._native.wait_for_room(timeout)

    def drain(self, *, timeout: Seconds | None = None) -> Work[None]:
        """Refuses new requests, generations and conversations from now on, with ClosedError.

        Open conversations go on. The work ends when no request is left, and each conversation has
        closed or has had no step for `transfer_timeout`. A timeout cuts nothing off.
        """
        return self._native.drain(timeout)

    def status(self) -> PoolStatus:
        return self._native.status()

    def metrics(self) -> str:
        """The status in Prometheus's text format."""
        return self._native.metrics()

    def close(self, timeout: Seconds | None = None) -> None:
        """Finishes the requests that nobody has waited for, and fails the others with ClosedError.

        Without a `timeout` it gives up when no handler has finished for `transfer_timeout`, or at
        once if the replicas have left. It raises TimeoutError if that cut off a dropped request,
        but has closed all the same. Ctrl-C interrupts it.
        """
        finished = self._native.begin_close(timeout)
        try:
            finished.wait()
        except BaseException:
            self._close_and_log(0)
            raise
        finally:
            _exit.forget(self)
        self._native.close(None)

    def _close_and_log(self, timeout: Seconds | None) -> None:
        try:
            self.close(timeout)
        except Error as error:
            self._log.error("%s", error)

    def __exit__(self, kind: object, value: object, traceback: object) -> None:
        if kind is None:
            self.close()
        else:
            self._close_and_log(0 if isinstance(value, KeyboardInterrupt) else None)

    async def __aexit__(self, kind: object, value: object, traceback: object) -> None:
        from asyncio import to_thread

        try:
            if not isinstance(value, KeyboardInterrupt):
                await self._native.begin_close(None)
        except BaseException:
            self._close_and_log(0)
            raise
        await to_thread(self.__exit__, kind, value, traceback)
