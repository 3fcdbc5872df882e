"""The scheduler's half: turns the life of each request into a plan for the workers."""

from __future__ import annotations

import hashlib
import json
import logging
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .. import holds
from ._settings import Settings


class Source(NamedTuple):
    """Where a prompt's blocks are held. `producer` is a key of `Settings.producers`."""

    producer: str
    key: str


class PlannedHold(NamedTuple):
    request_id: str
    key: str
    blocks: list[int]
    label: str


class PlannedPull(NamedTuple):
    request_id: str
    source: Source
    blocks: list[int]
    #: The leading blocks that the local prefix cache had.
    start: int
    label: str


@dataclass
class Plan:
    """What every worker does in one step, in this order."""

    promises: list[str] = field(default_factory=list)
    holds: list[PlannedHold] = field(default_factory=list)
    withdrawals: list[str] = field(default_factory=list)
    pulls: list[PlannedPull] = field(default_factory=list)
    #: The ids of requests that ended during their pull.
    cancels: list[str] = field(default_factory=list)
    declines: list[Source] = field(default_factory=list)


def _label(request: Any) -> str:
    """A hash of all that the prompt's blocks depend on.

    Without it a client could give the key of one prompt with another, and so leave wrong blocks in
    the prefix cache for everybody.
    """
    lora = request.lora_request.lora_name if request.lora_request else None
    media = [(item.identifier, item.mm_position.offset) for item in request.mm_features or ()]
    digest = hashlib.sha256(json.dumps([lora, request.cache_salt, media]).encode())
    digest.update(array("q", list(request.prompt_token_ids)))
    return digest.hexdigest()


def _has_label(request: Any) -> bool:
    """Not a prompt of embeddings, or one that can still grow."""
    return request.prompt_embeds is None and not request.resumable


class SchedulerHalf:
    """Each `request` is vLLM's Request. Its `kv_transfer_params` come from an HTTP client."""

    def __init__(self, settings: Settings, block_size: int, log: logging.Logger) -> None:
        self._settings, self._block_size, self._log = settings, block_size, log
        self._plan = Plan()
        # By request id:
        self._promised: dict[str, str] = {}
        self._unpulled: dict[str, Source] = {}
        self._local_tokens: dict[str, int] = {}
        self._pulling: set[str] = set()

    def add(self, request: Any) -> None:
        params = request.kv_transfer_params
        if not isinstance(params, dict):
            return
        if params.get("do_remote_prefill") and (source := self._source(request, params)):
            if _has_label(request):
                self._unpulled[request.request_id] = source
            else:
                self._plan.declines.append(source)
        if params.get("do_remote_decode") and self._settings.addresses and _has_label(request):
            # The response can reach a decoder before the next step tells the workers of the hold.
            key = self._promised[request.request_id] = holds.new_key()
            self._plan.promises.append(key)

    def _source(self, request: Any, params: dict[str, Any]) -> Source | None:
        producer, key = params.get("manyworld_producer"), params.get("manyworld_key")
        if not isinstance(producer, str) or producer not in self._settings.producers:
            problem = f'its manyworld_producer, {producer!r:.80}, is not one of "producers"'
        elif not isinstance(key, str) or not holds.is_key(key):
            problem = "its manyworld_key is not a key"
        else:
            return Source(producer, key)
        self._log.warning("request %r is computed here: %s", request.request_id, problem)
        return None

    def may_pull(self, request: Any) -> bool:
        return request.request_id in self._unpulled

    def tokens_to_pull(self, request: Any, local_tokens: int) -> int:
        if not self.may_pull(request):
            return 0
        self._local_tokens[request.request_id] = local_tokens
        missing: int = request.num_prompt_tokens - local_tokens
        return missing if missing > 1 else 0  # vLLM computes the last token in any case.

    def allocated(self, request: Any, blocks: list[int], tokens_to_pull: int) -> None:
        """Only the first call for a request counts, so one that is pre-empted is computed here."""
        source = self._unpulled.pop(request.request_id, None)
        local_tokens = self._local_tokens.pop(request.request_id, 0)
        if source is None:
            return
        if tokens_to_pull == 0:
            self._plan.declines.append(source)
            return
        start = local_tokens // self._block_size
        wanted = blocks[start : self._blocks_for(local_tokens + tokens_to_pull)]
        pull = PlannedPull(request.request_id, source, wanted, start, _label(request))
        self._plan.pulls.append(pull)
        self._pulling.add(request.request_id)

    def pulls_ended(self, request_ids: set[str]) -> None:
        self._pulling -= request_ids

    def finished(self, request: Any, blocks: list[int], completed: bool) -> dict[str, Any] | None:
        """The response's `kv_transfer_params`, if the blocks are now held."""
        request_id = request.request_id
        self._local_tokens.pop(request_id, None)
        if source := self._unpulled.pop(request_id, None):
            self._plan.declines.append(source)
        if request_id in self._pulling:
            self._plan.cancels.append(request_id)
        if (key := self._promised.pop(request_id, None)) is None:
            return None
        count = self._blocks_for(request.num_prompt_tokens)
        is_whole = request.num_computed_tokens >= request.num_prompt_tokens and len(blocks) >= count
        if not completed or not is_whole:
            self._plan.withdrawals.append(key)
            return None
        self._plan.holds.append(PlannedHold(request_id, key, blocks[:count], _label(request)))
        return {
            "do_remote_prefill": True,
            "do_remote_decode": False,
            "manyworld_producer": self._settings.addresses[0],
            "manyworld_key": key,
        }

    def has_plan(self) -> bool:
        return any(vars(self._plan).values())

    def take_plan(self) -> Plan:
        plan, self._plan = self._plan, Plan()
        return plan

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._block_size)
