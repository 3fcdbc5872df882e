"""Turns an answer's tokens into text as they come."""

from __future__ import annotations

from typing import Any

from tokenizers.decoders import DecodeStream  # type: ignore[import-untyped, unused-ignore]


class Answer:
    """Holds back half a character, and text that may become one of `stops`."""

    def __init__(self, tokenizer: Any, ends: set[int], stops: list[str], limit: int) -> None:
        self.tokenizer, self.ends, self.stops, self.limit = tokenizer, ends, stops, limit
        self.decoder = DecodeStream(skip_special_tokens=True)
        self.tokens: list[int] = []
        self.text = self.held = ""
        self.finish_reason: str | None = None

    def add(self, token: int) -> str:
        """The text that is now certain."""
        self.tokens.append(token)
        backend = self.tokenizer.backend_tokenizer
        if token in self.ends or len(self.tokens) == self.limit:
            self.finish_reason = "stop" if token in self.ends else "length"
            fresh = str(backend.decode(self.tokens)[len(self.text) :])
        else:
            fresh = self.held + (self.decoder.step(backend, token) or "")
        end = len(fresh)
        if found := [fresh.index(stop) for stop in self.stops if stop in fresh]:
            self.finish_reason, end = "stop", min(found)
        elif not self.finish_reason:
            begun = (i for i in range(end) if any(s.startswith(fresh[i:]) for s in self.stops))
            end = next(begun, end)
        self.text, self.held = self.text + fresh[:end], fresh[end:]
        return fresh[:end]
