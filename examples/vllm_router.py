#!/usr/bin/env python3
"""Fronts vLLM servers: each prompt goes to a prefiller, and then to a decoder that pulls it.

It needs starlette, uvicorn and httpx2, which come with vLLM. See docs/vllm.md.
"""

from __future__ import annotations

import argparse
import asyncio
import logging
from collections import deque
from collections.abc import AsyncIterator
from typing import Any

import httpx2 as httpx
import uvicorn
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

log = logging.getLogger("router")
#: A prefiller makes one token, and these would have it make more or stream it.
NOT_FOR_PREFILL = ("max_completion_tokens", "min_tokens", "n", "stream", "stream_options")


def error_response(status: int, message: str) -> Response:
    return JSONResponse({"error": {"message": message, "code": status}}, status)


async def relay(answer: httpx.Response) -> AsyncIterator[bytes]:
    try:
        async for chunk in answer.aiter_bytes():
            yield chunk
    finally:
        await answer.aclose()  # If the client has gone, this aborts the request.


class Router:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.prefillers = deque(url.rstrip("/") for url in options.prefill)
        self.decoders = deque(url.rstrip("/") for url in options.decode)
        self.client = httpx.AsyncClient(
            timeout=httpx.Timeout(None, connect=options.timeout),
            # A connection that is kept may be to a server that has since restarted.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def complete(self, request: Request) -> Response:
        try:
            body = await request.json()
        except ValueError:
            body = None
        if not isinstance(body, dict):
            return error_response(400, "the body must be a JSON object")
        body.pop("kv_transfer_params", None)  # With it a client could pin a prefiller's blocks.
        path = request.url.path
        headers = {
            name: value for name, value in request.headers.items() if name == "authorization"
        }
        prompt = body.get("prompt")
        # A response has room for one prompt's key, so a list of prompts goes straight on.
        if not isinstance(prompt, list) or all(isinstance(token, int) for token in prompt):
            body["kv_transfer_params"] = await self.prefill(path, body, headers)
        self.decoders.rotate()
        for url in list(self.decoders):
            ask = self.client.build_request("POST", url + path, json=body, headers=headers)
            try:
                answer = await self.client.send(ask, stream=True)
            except httpx.TransportError as error:
                log.warning("the decoder %s failed: %r", url, error)
                continue
            kind = answer.headers.get("content-type")
            return StreamingResponse(relay(answer), answer.status_code, media_type=kind)
        return error_response(503, "no decoder answers")

    async def prefill(self, path: str, body: dict[str, Any], headers: dict[str, str]) -> object:
        """What the decoder needs for its pull. With None it computes the prompt itself."""
        self.prefillers.rotate()
        url = self.prefillers[0]
        ask = {name: value for name, value in body.items() if name not in NOT_FOR_PREFILL}
        ask |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        answer = asyncio.create_task(self.client.post(url + path, json=ask, headers=headers))
        alive = asyncio.create_task(self.watch(url))
        try:
            async with asyncio.timeout(self.options.prefill_timeout):
                await asyncio.wait((answer, alive), return_when=asyncio.FIRST_COMPLETED)
            if not answer.done():
                raise alive.result()
            return answer.result().raise_for_status().json().get("kv_transfer_params")
        except (httpx.HTTPError, TimeoutError, ValueError) as error:
            log.warning("the prefiller %s failed: %r", url, error)
            return None
        finally:
            answer.cancel()
            alive.cancel()

    async def watch(self, url: str) -> httpx.HTTPError:
        """Returns when the server is frozen or gone. A long prompt is no reason to give up."""
        while True:
            try:
                health = await self.client.get(url + "/health", timeout=self.options.timeout)
                health.raise_for_status()
            except httpx.HTTPError as error:
                return error
            await asyncio.sleep(self.options.timeout / 8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--prefill", nargs="+", required=True, metavar="URL", help="such as http://10.0.0.1:8100")
    add("--decode", nargs="+", required=True, metavar="URL")
    add("--host", default="127.0.0.1", help="where to listen (default: %(default)s)")
    add("--port", type=int, default=8000, help="(default: %(default)s)")
    add("--timeout", type=float, default=2, help="seconds for a prefiller's /health (default: 2)")
    add("--prefill-timeout", type=float, default=60, help="seconds for a prompt (default: 60)")
    options = parser.parse_args()
    for url in options.prefill + options.decode:
        if not url.startswith(("http://", "https://")):
            parser.error(f"{url!r} must start with http:// or https://")
    if not (options.timeout > 0 and options.prefill_timeout > 0):
        parser.error("--timeout and --prefill-timeout must be above 0")
    complete = Router(options).complete
    paths = ("/v1/completions", "/v1/chat/completions")
    app = Starlette(routes=[Route(path, complete, methods=["POST"]) for path in paths])
    uvicorn.run(app, host=options.host, port=options.port, access_log=False)


if __name__ == "__main__":
    main()
