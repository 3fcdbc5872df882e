"""OpenAI's chat completions: what a request may say, and the shapes of answers and errors."""

from __future__ import annotations

import json
import time
import uuid
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response, StreamingResponse

import manyworld as mw
from chat_text import Answer


class Strict(BaseModel):
    """Refuses the options that it does not know, unless they are null."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def drop_nulls(cls, data: Any) -> Any:
        return {k: v for k, v in data.items() if v is not None} if isinstance(data, dict) else data


class TextPart(Strict):
    type: Literal["text"]
    text: str


class ChatMessage(Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: list[TextPart]

    @field_validator("content", mode="before")
    @classmethod
    def as_parts(cls, content: Any) -> Any:
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    def for_template(self) -> dict[str, str]:
        role = "system" if self.role == "developer" else self.role
        return {"role": role, "content": "\n".join(part.text for part in self.content)}


class StreamOptions(Strict):
    include_usage: bool = False


class ChatRequest(Strict):
    model: str
    messages: list[ChatMessage] = Field(min_length=1)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = None
    max_tokens: int | None = Field(default=None, ge=1)
    max_completion_tokens: int | None = Field(default=None, ge=1)
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field([], max_length=4)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    #: As in vLLM: adds `token_ids` to each choice.
    return_token_ids: bool = False
    #: A label for the caller's own use.
    user: str = ""
    # Many clients send these, with the values that change nothing.
    n: Literal[1] = 1
    frequency_penalty: Literal[0] = 0
    presence_penalty: Literal[0] = 0
    logprobs: Literal[False] = False
    store: Literal[False] = False

    @field_validator("stop", mode="before")
    @classmethod
    def as_list(cls, stop: Any) -> Any:
        return [stop] if isinstance(stop, str) else stop

    @classmethod
    def parse(cls, body: bytearray) -> ChatRequest:
        try:
            return cls.model_validate_json(body)
        except ValidationError as error:
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))[:200]
            reason = "not supported" if first["type"] == "extra_forbidden" else first["msg"]
            raise ApiError(400, f"{param or 'the body'}: {reason}", param or None) from None


@dataclass
class ApiError(Exception):
    status: int
    message: str
    param: str | None = None
    code: str | None = None

    @staticmethod
    def of(error: Exception) -> ApiError:
        match error:
            case ApiError():
                return error
            case HTTPException():
                return ApiError(error.status_code, error.detail)
            case mw.QueueFullError():
                return ApiError(429, str(error))
        return ApiError(500 if isinstance(error, mw.HandlerFailedError) else 503, str(error))

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        details = {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        return {"error": details}


async def error_response(_: object, error: Exception) -> Response:
    problem = ApiError.of(error)
    return JSONResponse(problem.body(), problem.status, getattr(error, "headers", None))


async def respond(
    ask: ChatRequest, prompt_tokens: int, answer: Answer, pieces: AsyncIterator[str]
) -> Response:
    """`pieces` has the text of each token, once that has been added to `answer`."""
    head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": ask.model}

    def usage() -> dict[str, int]:
        counts = {"prompt_tokens": prompt_tokens, "completion_tokens": len(answer.tokens)}
        return counts | {"total_tokens": sum(counts.values())}

    def choices(tokens: list[int], reason: str | None = None, **content: Any) -> list[Any]:
        ids = {"token_ids": tokens} if ask.return_token_ids else {}
        return [{"index": 0, **content, "logprobs": None, "finish_reason": reason, **ids}]

    def event(**fields: Any) -> str:
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk'} | fields)}\n\n"

    async def events(first: str) -> AsyncIterator[str]:
        yield event(choices=choices(answer.tokens, delta={"role": "assistant", "content": first}))
        try:
            async for piece in pieces:
                yield event(choices=choices(answer.tokens[-1:], delta={"content": piece}))
        except mw.Error as error:
            yield f"data: {json.dumps(ApiError.of(error).body())}\n\n"
            return
        yield event(choices=choices([], answer.finish_reason, delta={}))
        if ask.stream_options.include_usage:
            yield event(choices=[], usage=usage())
        yield "data: [DONE]\n\n"

    if ask.stream:
        # Until the first token, an error can still have its own status.
        stream = events(await anext(pieces))
        return StreamingResponse(stream, 200, {"Cache-Control": "no-cache"}, "text/event-stream")
    message = {"role": "assistant", "content": "".join([piece async for piece in pieces])}
    whole = choices(answer.tokens, answer.finish_reason, message=message)
    return JSONResponse(head | {"object": "chat.completion", "choices": whole, "usage": usage()})
