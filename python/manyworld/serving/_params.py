"""A request's `params` as JSON text. Whatever would not arrive as it was given is refused."""

from __future__ import annotations

import json
import math

decode = json.loads
_encoder = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), check_circular=False)
_ALWAYS_JSON = frozenset({str, int, bool, type(None)})


def encode(params: object) -> bytes:
    try:
        _check(params, "params")
        return _encoder.encode(params).encode()
    except RecursionError:
        raise ValueError("params is not JSON: it contains itself, or is nested too deep") from None
    except UnicodeEncodeError:
        raise ValueError("params is not JSON: a str in it has a lone surrogate") from None


def _check(value: object, path: str) -> None:
    if isinstance(value, dict):
        for key, each in value.items():
            if not isinstance(key, str):
                raise TypeError(f"{path} is not JSON: its key {key!r} is not a str")
            if type(each) not in _ALWAYS_JSON:
                _check(each, f"{path}[{key!r}]")
    elif isinstance(value, list | tuple):
        for index, each in enumerate(value):
            if type(each) not in _ALWAYS_JSON:
                _check(each, f"{path}[{index}]")
    elif isinstance(value, float):
        if not math.isfinite(value):
            raise ValueError(f"{path} is not JSON: it is {value}")
    elif not isinstance(value, str | int | None):
        raise TypeError(f"{path} is not JSON: its type is {type(value).__name__}")
