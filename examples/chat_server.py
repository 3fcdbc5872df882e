#!/usr/bin/env python3
"""Serves a chat model through OpenAI's API, from two stages of replicas that may die.

It needs torch, transformers 5, starlette, pydantic and uvicorn. See docs/chat_server.md.
"""

from __future__ import annotations

import argparse
import asyncio
import logging
import os
import random
import signal
import socket
import sys
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

import numpy as np
import uvicorn
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

import chat_model
import manyworld as mw
from chat_protocol import ApiError, ChatRequest, error_response, respond
from chat_text import Answer
from local_replicas import EVICTED, LocalReplicas, ProblemError, print_status
from manyworld.serving import Pool, Replica

STAGES = 2
#: A long prompt goes in steps of this many tokens, so that other chats get their turns.
PROMPT_STEP = 256
MAX_BODY_BYTES = 1 << 20


def serve_stage(
    model: Any, leaders: list[str], options: argparse.Namespace, stage: int, name: str | None
) -> None:
    version = chat_model.version_of(model)
    layers = chat_model.Stage(model, stage, STAGES)
    del model  # A replica that runs apart keeps only its own half.
    chat_model.place(layers, options.device, options.threads)
    replica = Replica(
        leaders,
        stage=stage,
        name=name,
        model=options.served_as,
        version=version,
        max_conversations=options.max_chats,
        http=options.http if options.join else None,
        device=None if options.device == "cpu" else options.device,
        on_evicted=lambda _: os._exit(EVICTED),
    )
    if options.join and options.http:
        print_status(f"metrics at http://{replica.http_address}/metrics")
    signal.signal(signal.SIGTERM, lambda *_: replica.drain())
    replica.run_batches(layers.handle, max_batch=options.max_batch)


class Chats:
    """The web application."""

    def __init__(self, pool: Pool, options: argparse.Namespace) -> None:
        self.pool, self.name, self.timeout = pool, options.served_as, options.timeout
        self.context = chat_model.load_config(options.model).max_position_embeddings
        self.tokenizer = chat_model.load_tokenizer(options.model)
        self.ends = chat_model.end_tokens(options.model)
        self.created, self.tokens_made = int(time.time()), 0
        self.app = Starlette(
            routes=[
                Route("/v1/chat/completions", self.complete, methods=["POST"]),
                Route("/v1/models", self.models),
                Route("/v1/models/{model:path}", self.models),
            ],
            exception_handlers=dict.fromkeys(
                (ApiError, HTTPException, ClientDisconnect, mw.Error), error_response
            ),
        )

    async def generate(
        self, ask: ChatRequest, prompt: list[int], answer: Answer
    ) -> AsyncGenerator[str]:
        """The text of each token. If a replica is lost, a `submit` just takes longer."""
        draws = random.Random(ask.seed)
        sampling = {"temperature": ask.temperature, "top_p": ask.top_p}
        unsent = prompt
        async with self.pool.conversation(model=self.name, compact=chat_model.compact) as chat:
            while not answer.finish_reason:
                step, unsent = unsent[:PROMPT_STEP], unsent[PROMPT_STEP:]
                params = sampling | {"draw": draws.random()}
                reply = await chat.submit(
                    {"input": np.array(step)}, params=params, timeout=self.timeout
                )
                if not unsent:
                    # The token is the next step's input, so a replay rebuilds the same cache.
                    unsent = reply["token"].numpy().tolist()
                    self.tokens_made += 1
                    yield answer.add(unsent[0])

    async def complete(self, request: Request) -> ASGIApp:
        ask = ChatRequest.parse(await read_body(request))
        self.check_model(ask.model)
        messages = [message.for_template() for message in ask.messages]
        prompt = await asyncio.to_thread(chat_model.prompt_of, self.tokenizer, messages)
        room = self.context - len(prompt)
        limit = ask.max_completion_tokens or ask.max_tokens or max(room, 1)
        if limit > room:
            problem = (
                f"the model's context has {self.context} tokens, but the messages take"
                f" {len(prompt)} and the answer {limit}; shorten them, or lower max_tokens"
            )
            raise ApiError(400, problem, "messages", "context_length_exceeded")
        answer = Answer(self.tokenizer, self.ends, ask.stop, limit)

        async def reply(scope: Scope, receive: Receive, send: Send) -> None:
            async with aclosing(self.generate(ask, prompt, answer)) as pieces:
                response = await respond(ask, len(prompt), answer, pieces)
                await response(scope, receive, send)

        return partial(until_client_leaves, reply)

    async def models(self, request: Request) -> Response:
        card = {"id": self.name, "object": "model", "created": self.created, "owned_by": "local"}
        if "model" in request.path_params:
            self.check_model(request.path_params["model"])
            return JSONResponse(card)
        return JSONResponse({"object": "list", "data": [card]})

    def check_model(self, name: str) -> None:
        if name != self.name:
            problem = f"there is no model {name[:200]!r}; this server has {self.name!r}"
            raise ApiError(404, problem, "model", "model_not_found")


async def read_body(request: Request) -> bytearray:
    body = bytearray()
    async for part in request.stream():
        body += part
        if len(body) > MAX_BODY_BYTES:
            raise ApiError(400, f"the body is longer than {MAX_BODY_BYTES} bytes")
    return body


async def until_client_leaves(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """The body has been read, so all that `receive` can still bring is the disconnect."""
    replying, gone = (
        asyncio.ensure_future(app(scope, receive, send)),
        asyncio.ensure_future(receive()),
    )
    try:
        await asyncio.wait([replying, gone], return_when=asyncio.FIRST_COMPLETED)
    finally:
        gone.cancel()
        replying.cancel()
    if replying.done():
        replying.result()


async def run_web(
    chats: Chats, listener: socket.socket, replicas: LocalReplicas, options: argparse.Namespace
) -> None:
    """Until SIGTERM or Ctrl-C, at which uvicorn stops listening and finishes the open chats."""
    config = uvicorn.Config(
        chats.app, log_config=None, lifespan="off", timeout_graceful_shutdown=options.timeout
    )
    server = uvicorn.Server(config)
    # uvicorn raises the signal again once it has stopped, and that must not end the process.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, server.handle_exit)
    serving = asyncio.create_task(server.serve([listener]))
    host, port = listener.getsockname()[:2]
    url = f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"
    print_status(f"serving {chats.name} at {url}")
    draining, last_fault = None, 0
    while not serving.done():
        await asyncio.wait([serving], timeout=0.05)
        replicas.replace_and_thaw()
        if server.should_exit and draining is None:
            draining = chats.pool.drain()  # From now on /readyz says so.
            signal.signal(signal.SIGINT, signal.SIG_DFL)  # Another Ctrl-C does not wait.
        due = options.chaos and chats.tokens_made >= last_fault + options.chaos_every
        if due and (fault := replicas.inject_fault()):
            last_fault += options.chaos_every
            print_status(f"chaos: {fault}")
    serving.result()


def lead(options: argparse.Namespace) -> None:
    family = socket.AF_INET6 if ":" in options.host else socket.AF_INET
    try:
        listener = socket.create_server((options.host, options.port), family=family)
    except OSError as error:
        raise ProblemError(f"cannot listen at {options.host}:{options.port}: {error}") from None
    # Under chaos, a step can meet many deaths without being their cause.
    attempts = 30 if options.chaos else 3
    with Pool(options.listen, stages=STAGES, max_attempts=attempts, http=options.http) as pool:
        chats = Chats(pool, options)
        model = chat_model.load_model(options.model) if options.replicas else None
        serve = partial(serve_stage, model, [pool.address], options)
        with LocalReplicas(pool, serve, STAGES, options.replicas, options.seed) as replicas:
            print_status(f"replicas join with: --join {pool.address} --stage 0, or --stage 1")
            if options.http:
                print_status(f"metrics at http://{pool.http_address}/metrics")
            try:
                asyncio.run(run_web(chats, listener, replicas, options))
            finally:
                if options.chaos:
                    print_status(replicas.report())


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="of the API (default: %(default)s)")
    add("--port", type=int, default=8000, help="of the API (default: %(default)s)")
    add("--model", default=chat_model.MODEL, help="a name on Hugging Face, or a folder")
    add("--served-as", metavar="NAME", help="what clients call the model (default: as --model)")
    add("--timeout", type=int, default=300, help="seconds for one token (default: %(default)s)")
    add("--http", metavar="HOST:PORT", help="where to serve /metrics, /readyz and /livez")
    add("--replicas", type=int, default=2, help="to start here for each stage (default: 2)")
    add("--max-batch", type=int, default=16, help="chats in one pass (default: %(default)s)")
    add("--max-chats", type=int, default=64, help="that a replica holds (default: %(default)s)")
    add("--threads", type=int, default=1, help="of each replica (default: 1)")
    add("--device", default="cpu", help="of the replicas, such as cuda:0 (default: cpu)")
    add("--chaos", action="store_true", help="kill, freeze and add replicas meanwhile")
    add("--chaos-every", type=int, default=25, metavar="N", help="tokens per fault (default: 25)")
    add("--seed", type=int, default=0, help="picks the victims of --chaos")
    add("--listen", default="127.0.0.1:0", metavar="HOST:PORT", help="where replicas join")
    add("--join", nargs="+", action="extend", metavar="HOST:PORT", help="be a replica of these")
    add("--stage", type=int, choices=range(STAGES), help="with --join")
    add("--name", help="with --join: what the leaders call this replica")
    options = parser.parse_args()
    options.served_as = options.served_as or options.model
    if (options.stage is None) != (options.join is None):
        parser.error("--join and --stage go together")
    if options.chaos and (options.join or options.replicas == 0):
        parser.error("--chaos needs a leader that starts its own replicas")
    if not 0 <= options.port < 65536 or options.replicas < 0:
        parser.error("--port must be from 0 to 65535, and --replicas at least 0")
    for name in ("timeout", "max_batch", "max_chats", "threads", "chaos_every"):
        if getattr(options, name) < 1:
            parser.error(f"--{name.replace('_', '-')} must be at least 1")
    return options


def main() -> None:
    options = parse_options()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("manyworld").setLevel(logging.ERROR if options.chaos else logging.WARNING)
    try:
        if options.join:
            load = chat_model.load_model
            serve_stage(load(options.model), options.join, options, options.stage, options.name)
        else:
            lead(options)
    except (ProblemError, mw.Error) as error:
        sys.exit(f"{os.path.basename(sys.argv[0])}: {error}")
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)


if __name__ == "__main__":
    main()
