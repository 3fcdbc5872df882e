#!/usr/bin/env python3
"""Streams a sampled answer from an engine that has its own loop, even if its replica dies.

It needs torch and transformers 5. See docs/chat_server.md.
"""

from __future__ import annotations

import argparse
import asyncio
import random
import sys
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

import torch

import chat_model
import manyworld as mw
from chat_text import Answer
from local_replicas import LocalReplicas, ProblemError, print_status
from manyworld.serving import Pool, Replica, Request


@dataclass(eq=False)
class Sequence:
    unread: torch.Tensor
    temperature: float
    cache: chat_model.Cache = field(default_factory=dict)


class Engine:
    """An engine of vLLM's kind, which knows nothing of Manyworld: one loop runs all prompts."""

    def __init__(self, model: Any) -> None:
        self.layers = chat_model.Stage(model, 0, 1)
        self.waiting: asyncio.Queue[tuple[Sequence, asyncio.Queue[torch.Tensor]]] = asyncio.Queue()

    async def generate(self, ids: torch.Tensor, temperature: float) -> AsyncGenerator[torch.Tensor]:
        sequence, tokens = Sequence(ids, temperature), asyncio.Queue[torch.Tensor]()
        while True:
            self.waiting.put_nowait((sequence, tokens))
            sequence.unread = await tokens.get()
            yield sequence.unread

    async def loop(self) -> None:
        while True:
            batch = [await self.waiting.get()]
            batch += [self.waiting.get_nowait() for _ in range(self.waiting.qsize())]
            inputs, caches = [s.unread for s, _ in batch], [s.cache for s, _ in batch]
            outputs = await asyncio.to_thread(self.layers, inputs, caches)
            for (sequence, tokens), logits in zip(batch, outputs, strict=True):
                token = chat_model.sample(logits, sequence.temperature, draw=random.random())
                tokens.put_nowait(token)


async def serve(engine: Engine, ends: set[int], address: str, name: str) -> None:
    async def handle(request: Request) -> AsyncGenerator[dict[str, torch.Tensor]]:
        # After a loss, the tokens that the caller already has become part of the prompt.
        made = [output["token"].torch() for output in request.delivered]

        def finished() -> bool:
            return len(made) >= request.params["max_tokens"] or any(
                int(t) in ends for t in made[-1:]
            )

        ids = torch.cat([request["prompt"].torch(), *made])
        async with aclosing(engine.generate(ids, request.params["temperature"])) as tokens:
            while not finished():
                made.append(await anext(tokens))
                yield {"token": made[-1]}

    async with asyncio.TaskGroup() as tasks, Replica(address, name=name, resumable=True) as replica:
        loop = tasks.create_task(engine.loop())
        await replica.run_async(handle, concurrency=64)
        loop.cancel()


def ask(options: argparse.Namespace) -> None:
    tokenizer, ends = chat_model.load_tokenizer(options.model), chat_model.end_tokens(options.model)
    model = chat_model.load_model(options.model)
    prompt = chat_model.prompt_of(tokenizer, [{"role": "user", "content": options.question}])
    params = {"temperature": options.temperature, "max_tokens": options.max_tokens}
    answer = Answer(tokenizer, ends, [], options.max_tokens)

    def run_replica(_: int, name: str) -> None:
        asyncio.run(serve(Engine(model), ends, pool.address, name))

    with Pool("127.0.0.1:0") as pool, LocalReplicas(pool, run_replica, 1, 2) as replicas:
        for output in pool.generate({"prompt": torch.tensor(prompt)}, params=params):
            print(answer.add(int(output["token"].torch())), end="", flush=True)
            if options.chaos and len(answer.tokens) % 8 == 0:
                replicas.inject_fault()
            replicas.replace_and_thaw()
        print()
        if options.chaos:
            print_status(replicas.report())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("question")
    add("--model", default=chat_model.MODEL, help="a name on Hugging Face, or a folder")
    add("--temperature", type=float, default=0.7, help="0 to 2 (default: %(default)s)")
    add("--max-tokens", type=int, default=100, help="of the answer (default: %(default)s)")
    add("--chaos", action="store_true", help="kill, freeze or add a replica every 8 tokens")
    options = parser.parse_args()
    if not 0 <= options.temperature <= 2 or options.max_tokens < 1:
        parser.error("--temperature must be from 0 to 2, and --max-tokens at least 1")
    try:
        ask(options)
    except (ProblemError, mw.Error) as error:
        sys.exit(f"{parser.prog}: {error}")


if __name__ == "__main__":
    main()
