"""Reads vLLM's configuration: the connector's settings, what it refuses, and the cache's layout."""

from __future__ import annotations

import json
import math
from dataclasses import dataclass
from typing import Any

from .._types import WorldOptions
from ..errors import InvalidArgumentError, UnavailableError

_DURATIONS = ("lease", "timeout", "pull_timeout")
_TEXTS = ("model", "token_file", "backend", "listen_address", "socket_directory")
_SETTINGS = ("address", "producers", *_DURATIONS, *_TEXTS)


@dataclass(frozen=True)
class Settings:
    #: Where each tensor-parallel rank of this server listens. Empty if it is no producer.
    addresses: list[str]
    #: The same for each producer that may be dialled, by the address of its rank 0.
    producers: dict[str, list[str]]
    lease: float
    pull_timeout: float | None
    model: str | None
    token_file: str | None
    world_options: WorldOptions


def _invalid(problem: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"ManyworldConnector: in kv_connector_extra_config, {problem}")


def _split(address: object, name: str, ports: int = 1) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or not port.isdecimal() or len(port) > 5 or not 0 < int(port) <= 65536 - ports:
        raise _invalid(f'"{name}" has {address!r}; give HOST:PORT, with a port other than 0')
    if host in ("0.0.0.0", "[::]"):
        raise _invalid(f'"{name}" has {address!r}; give a host that decoders can dial')
    return host, int(port)


def _rank_addresses(given: object, name: str, ranks: int) -> list[str]:
    """From a list with one for each rank, or from rank 0's: the others take the next ports."""
    if not isinstance(given, list):
        host, port = _split(given, name, ranks)
        return [f"{host}:{port + rank}" for rank in range(ranks)]
    if len(given) != ranks:
        raise _invalid(f'"{name}" has a list of {len(given)} addresses for {ranks} ranks')
    return ["{}:{}".format(*_split(address, name)) for address in given]


def read_settings(config: Any) -> Settings:
    """`config` is a VllmConfig."""
    transfer, ranks = config.kv_transfer_config, config.parallel_config.tensor_parallel_size
    given = {k: v for k, v in transfer.kv_connector_extra_config.items() if v is not None}
    for name, value in given.items():
        if name not in _SETTINGS:
            raise _invalid(f"{name!r} is unknown; the settings are {', '.join(_SETTINGS)}")
        if name in _DURATIONS and (type(value) not in (int, float) or not 0 < value < math.inf):
            raise _invalid(f'"{name}" is {value!r}; give a number of seconds above 0')
        if name in _TEXTS and not isinstance(value, str):
            raise _invalid(f'"{name}" is {value!r}; give a string')
    for name, needed, meaning in (
        ("address", transfer.is_kv_producer, "the HOST:PORT that decoders dial"),
        ("producers", transfer.is_kv_consumer, "a list of each prefiller's address"),
    ):
        if needed and not given.get(name):
            raise _invalid(f'a {transfer.kv_role} needs "{name}": {meaning}')
        if name in given and not needed:
            raise _invalid(f'a {transfer.kv_role} has no use for "{name}"')
    if not isinstance(listed := given.get("producers", []), list):
        raise _invalid(f'"producers" is {listed!r}; give a list')
    producers = [_rank_addresses(each, "producers", ranks) for each in listed]
    return Settings(
        addresses=_rank_addresses(given["address"], "address", ranks) if "address" in given else [],
        producers={addresses[0]: addresses for addresses in producers},
        lease=given.get("lease", 60.0),
        pull_timeout=given.get("pull_timeout"),
        model=given.get("model"),
        token_file=given.get("token_file"),
        world_options={
            "timeout": given.get("timeout"),
            "backend": given.get("backend"),
            "listen_address": given.get("listen_address"),
            "socket_directory": given.get("socket_directory"),
        },
    )


def refuse_unsupported(config: Any, cache_config: Any) -> None:
    """`config` is a VllmConfig, and `cache_config` a KVCacheConfig."""
    parallel, groups = config.parallel_config, cache_config.kv_cache_groups
    managers = {group.manager_config.manager_cls.__name__ for group in groups}
    features = {
        "pipeline parallelism": parallel.pipeline_parallel_size > 1,
        "data parallelism": parallel.data_parallel_size > 1,
        "decode context parallelism": parallel.decode_context_parallel_size > 1,
        "prefill context parallelism": parallel.prefill_context_parallel_size > 1,
        "speculative decoding": config.speculative_config is not None,
        "sleep mode": config.model_config.enable_sleep_mode,
        "KV checksums": config.kv_transfer_config.enable_kv_checksum,
        f"a model with {len(groups)} KV cache groups": len(groups) != 1,
        **{f"a KV cache with a {name}": name != "FullAttentionManager" for name in managers},
    }
    if used := [name for name, is_used in features.items() if is_used]:
        raise UnavailableError(f"ManyworldConnector does not support {', or '.join(used)}")


def layout_of(config: Any, cache_config: Any, settings: Settings) -> dict[str, object]:
    """What two servers must share for a block of one to mean the same in the other."""
    model = config.model_config
    layout = {
        "model": settings.model or f"{model.model}@{model.revision or 'main'}",
        "hf_overrides": model.hf_overrides
        if isinstance(model.hf_overrides, dict)
        else "a function",
        "dtype": model.dtype,
        "quantization": model.quantization,
        "kv_cache_dtype": config.cache_config.cache_dtype,
        "kv_cache_layout": cache_config.kv_cache_layout,
        "block_size": cache_config.kv_cache_groups[0].block_size,
        "tensor_parallel_size": config.parallel_config.tensor_parallel_size,
    }
    # A layout is JSON, and these have such things as a torch.dtype.
    return dict(json.loads(json.dumps(layout, default=str), parse_constant=str))
