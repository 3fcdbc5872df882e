#!/usr/bin/env python3
"""Fronts vLLM servers: each prompt goes to a prefiller, and then to a decoder that pulls it.

It needs starlette, uvicorn and httpx2, which come with vLLM. See docs/vllm.md.
"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import json
import logging
from collections import deque
from collections.abc import AsyncIterator, Awaitable
from typing import Any, TypeVar

import httpx2 as httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

log = logging.getLogger("router")
#: A prefiller makes one token, and these would have it make more or stream it.
NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")
REQUEST_HEADERS = (b"authorization", b"x-request-id")
RESPONSE_HEADERS = (b"content-type", b"retry-after", b"x-request-id")
Headers = list[tuple[bytes, bytes]]
T = TypeVar("T")


def only(names: tuple[bytes, ...], headers: Headers) -> Headers:
    return [(name.lower(), value) for name, value in headers if name.lower() in names]


def json_object(text: bytes) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("it is not an object")
    # Python reads NaN and lone surrogates, but they cannot be sent on.
    json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    return value


def error_response(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "code": status}}, status)


async def bounded(step: Awaitable[T], watch: Awaitable[Exception], seconds: float) -> T:
    """The result of `step`. It raises the error that `watch` finds first, or TimeoutError."""
    answer, alarm = asyncio.ensure_future(step), asyncio.ensure_future(watch)
    try:
        await asyncio.wait((answer, alarm), timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        if answer.done():
            return answer.result()
        raise alarm.result() if alarm.done() else TimeoutError(f"nothing came for {seconds:g} s")
    finally:
        answer.cancel()
        alarm.cancel()


class Router:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.prefillers = deque(url.rstrip("/") for url in options.prefill)
        self.decoders = deque(url.rstrip("/") for url in options.decode)
        #: The servers to pass over, each with the task that waits for it to answer again.
        self.frozen: dict[str, asyncio.Task[None]] = {}
        #: The latest call of /health, by server and timeout. All requests that wait share it.
        self.probes: dict[tuple[str, float], asyncio.Task[httpx.HTTPError | None]] = {}
        self.client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=options.timeout),
            # A connection that is kept may be to a server that has since restarted.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    def app(self) -> Starlette:
        posts, gets = ("/v1/completions", "/v1/chat/completions"), ("/health", "/v1/models")
        routes = [Route(path, self.complete, methods=["POST"]) for path in posts]
        return Starlette(routes=routes + [Route(path, self.get) for path in gets])

    async def get(self, request: Request) -> Response:
        return await self.ask_decoders("GET", request, timeout=self.options.timeout)

    async def complete(self, request: Request) -> Response:
        try:
            body = json_object(await request.body())
        except (ValueError, RecursionError, ClientDisconnect) as error:
            return error_response(400, f"the body must be a JSON object: {error}")
        answer = asyncio.create_task(self.prefill_and_decode(request, body))
        gone = asyncio.ensure_future(request.receive())  # After the body, only a disconnect comes.
        try:
            await asyncio.wait((answer, gone), return_when=asyncio.FIRST_COMPLETED)
            return answer.result() if answer.done() else error_response(499, "the client left")
        finally:
            answer.cancel()  # This closes its connection, and so the server aborts the request.
            gone.cancel()

    async def prefill_and_decode(self, request: Request, body: dict[str, Any]) -> Response:
        body.pop("kv_transfer_params", None)  # With it a client could pin a prefiller's blocks.
        prompt = body.get("prompt")
        # A response has room for one prompt's key, so a list of prompts goes straight on.
        if not isinstance(prompt, list) or all(type(token) is int for token in prompt):
            body["kv_transfer_params"] = await self.prefill(request, body)
        return await self.ask_decoders("POST", request, json=body)

    async def ask_decoders(self, method: str, request: Request, **options: Any) -> Response:
        headers = only(REQUEST_HEADERS, request.headers.raw)
        response = error_response(503, "no decoder answers")
        if method == "POST":
            self.decoders.rotate()
        for url in list(self.decoders):
            if url in self.frozen:
                continue
            path = request.url.path
            ask = self.client.build_request(method, url + path, headers=headers, **options)
            try:
                sent = self.client.send(ask, stream=True)
                # A GET has a short timeout of its own, which a decoder that is only busy can miss.
                answer = await (sent if method == "GET" else self.from_decoder(url, headers, sent))
                chunks = self.relay(url, headers, answer)
                if answer.status_code == 503:
                    response = Response(b"".join([chunk async for chunk in chunks]), 503)
                else:
                    response = StreamingResponse(chunks, answer.status_code)
            except (httpx.TransportError, TimeoutError) as error:
                log.warning("the decoder %s failed: %r", url, error)
                if isinstance(error, TimeoutError):  # It may be too long a request for any decoder.
                    return error_response(504, f"the decoder exceeded --decode-timeout: {error}")
                continue
            response.raw_headers += only(RESPONSE_HEADERS, answer.headers.raw)
            if answer.status_code != 503:
                break
        return response

    async def relay(
        self, url: str, headers: Headers, answer: httpx.Response
    ) -> AsyncIterator[bytes]:
        """An error breaks the client's connection, so it cannot take the answer for complete."""
        chunks = answer.aiter_bytes()
        try:
            while chunk := await self.from_decoder(url, headers, anext(chunks, b"")):
                yield chunk
        finally:
            await answer.aclose()  # If the client has gone, this aborts the request.

    async def from_decoder(self, url: str, headers: Headers, step: Awaitable[T]) -> T:
        try:
            return await bounded(step, self.watch_decoder(url), self.options.decode_timeout)
        except (httpx.TimeoutException, TimeoutError) as error:
            self.pass_over(url, headers, error)
            raise

    async def prefill(self, request: Request, body: dict[str, Any]) -> object:
        """What the decoder needs for its pull. With None it computes the prompt itself."""
        for _ in range(len(self.prefillers)):
            self.prefillers.rotate()
            if (url := self.prefillers[0]) not in self.frozen:
                break
        else:
            return None
        path, headers = request.url.path, only(REQUEST_HEADERS, request.headers.raw)
        ask = {name: value for name, value in body.items() if name not in NOT_FOR_PREFILL}
        ask |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        try:
            answer = await bounded(
                self.client.post(url + path, json=ask, headers=headers),
                self.watch(url, self.options.timeout),
                self.options.prefill_timeout,
            )
            params = json_object(answer.raise_for_status().content)["kv_transfer_params"]
            return params if isinstance(params, dict) else None
        except (httpx.HTTPError, TimeoutError, ValueError, KeyError) as error:
            log.warning("the prefiller %s failed: %r", url, error)
            if isinstance(error, httpx.TimeoutException | TimeoutError):
                self.pass_over(url, headers, error)
            return None

    def pass_over(self, url: str, headers: Headers, timeout: Exception) -> None:
        if url not in self.frozen:
            engine_only = isinstance(timeout, TimeoutError)
            self.frozen[url] = asyncio.create_task(self.await_thaw(url, headers, engine_only))

    async def await_thaw(self, url: str, headers: Headers, engine_only: bool) -> None:
        """Any answer will do, and so will a refusal: neither makes a request wait."""
        ask = self.client.build_request("GET", url + "/health", timeout=self.options.timeout)
        if engine_only:  # /health answers without the engine.
            ask = self.client.build_request(
                "POST",
                url + "/v1/completions",
                json={"prompt": "a", "max_tokens": 1},
                headers=headers,
                timeout=self.options.prefill_timeout,
            )
        with contextlib.suppress(httpx.HTTPError):
            while True:
                with contextlib.suppress(httpx.TimeoutException):
                    await self.client.send(ask)
                    break
        del self.frozen[url]

    async def watch_decoder(self, url: str) -> httpx.HTTPError:
        """Returns only when it is frozen. One that refuses may still be finishing its requests."""
        while True:
            seconds = self.options.decode_health_timeout
            await asyncio.sleep(seconds / 8)  # While tokens flow, there is no need to ask.
            if isinstance(error := await self.watch(url, seconds), httpx.TimeoutException):
                return error

    async def watch(self, url: str, seconds: float) -> httpx.HTTPError:
        """Returns when the server is frozen or gone. A long prompt is no reason to give up."""
        while True:
            probe = self.probes.get((url, seconds))
            if probe is None or probe.done():
                probe = self.probes[url, seconds] = asyncio.create_task(self.probe(url, seconds))
            if (error := await asyncio.shield(probe)) is not None:
                return error

    async def probe(self, url: str, seconds: float) -> httpx.HTTPError | None:
        try:
            (await self.client.get(url + "/health", timeout=seconds)).raise_for_status()
        except httpx.HTTPError as error:
            return error
        await asyncio.sleep(seconds / 8)
        return None


def positive(text: str) -> float:
    if not (value := float(text)) > 0:
        raise argparse.ArgumentTypeError("must be above 0")
    return value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefill", nargs="+", required=True, metavar="URL", help="such as http://10.0.0.1:8100")
    add("--decode", nargs="+", required=True, metavar="URL")
    add("--host", default="127.0.0.1", help="where to listen (default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")
    for flag, default, what in (
        ("--timeout", 2, "a prefiller's /health"),
        ("--prefill-timeout", 60, "a prompt"),
        ("--decode-health-timeout", 10, "a decoder's /health"),
        ("--decode-timeout", 600, "a whole answer, or the next piece of a streamed one"),
    ):
        add(flag, type=positive, default=default, help=f"seconds for {what} (default: {default})")
    options = parser.parse_args()
    for url in options.prefill + options.decode:
        if not url.startswith(("http://", "https://")):
            parser.error(f"{url!r} must start with http:// or https://")
    uvicorn.run(Router(options).app(), host=options.host, port=options.port, access_log=False)


if __name__ == "__main__":
    main()
