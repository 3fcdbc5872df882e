"""ManyworldConnector: vLLM's hooks, each passed to the scheduler's or the worker's half."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from vllm import __version__ as vllm_version
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
    KVConnectorRole,
    KVConnectorTransferResults,
)
from vllm.distributed.parallel_state import get_tensor_model_parallel_rank
from vllm.logger import init_logger
from vllm.v1.metrics.cache_hit_source import CacheHitSource
from vllm.v1.request import RequestStatus

from ._scheduler import Plan, SchedulerHalf
from ._settings import layout_of, read_settings, refuse_unsupported
from ._worker import WorkerHalf, pools_of

TESTED_VLLM = "0.36.0"
_COMPLETED = (RequestStatus.FINISHED_STOPPED, RequestStatus.FINISHED_LENGTH_CAPPED)
# vLLM shows only the loggers below its own.
_log = init_logger("vllm.manyworld")


@dataclass
class Metadata(KVConnectorMetadata):
    plan: Plan


class ManyworldConnector(KVConnectorBase_V1):
    """vLLM makes one in the scheduler, and one in each worker."""

    _cache_hit_source = CacheHitSource.P2P

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        refuse_unsupported(vllm_config, kv_cache_config)
        self._settings = read_settings(vllm_config)
        self._worker: WorkerHalf | None = None
        if role != KVConnectorRole.SCHEDULER:
            return
        block_size = kv_cache_config.kv_cache_groups[0].block_size
        self._scheduler = SchedulerHalf(self._settings, block_size, _log)
        if vllm_version.partition("+")[0] != TESTED_VLLM:
            _log.warning("ManyworldConnector is tested with vLLM %s only", TESTED_VLLM)
        policy = vllm_config.kv_transfer_config.kv_load_failure_policy
        if self._settings.producers and policy != "recompute":
            _log.warning(
                "A request will fail if its prefiller does. To compute it here instead, "
                'add "kv_load_failure_policy": "recompute" to --kv-transfer-config'
            )

    @classmethod
    def supports_sleep_mode(cls, kv_transfer_config: Any) -> bool:
        return False

    # In the scheduler.

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request)

    def may_load_async(self, request: Any) -> bool:
        return self._scheduler.may_pull(request)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int, bool]:
        tokens = self._scheduler.tokens_to_pull(request, num_computed_tokens)
        return tokens, tokens > 0

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        if self._scheduler.may_pull(request):
            self._scheduler.allocated(request, blocks.get_block_ids()[0], num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Metadata:
        return Metadata(self._scheduler.take_plan())

    def has_pending_push_work(self) -> bool:
        return self._scheduler.has_plan()

    def update_connector_output(self, connector_output: Any) -> None:
        self._scheduler.pulls_ended(connector_output.finished_recving or set())

    def request_finished(
        self, request: Any, block_ids: list[int]
    ) -> tuple[bool, dict[str, Any] | None]:
        params = self._scheduler.finished(request, block_ids, request.status in _COMPLETED)
        return params is not None, params

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, Any]) -> None:
        config, cache_config = self._vllm_config, self._kv_cache_config
        layout = layout_of(config, cache_config, self._settings) | {
            "vLLM": vllm_version,
            "attention_backend": [each.get_name() for each in get_current_attn_backends(config)],
        }
        pools = pools_of(kv_caches.values(), cache_config.num_blocks)
        rank = get_tensor_model_parallel_rank()
        self.shutdown()
        self._worker = WorkerHalf(self._settings, rank, pools, layout, _log)

    def bind_connector_metadata(self, connector_metadata: Metadata) -> None:
        super().bind_connector_metadata(connector_metadata)
        # start_load_kv comes after the forward pass, and a decoder may be waiting already.
        assert self._worker is not None
        self._worker.start_holds(connector_metadata.plan)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        assert self._worker is not None
        self._worker.start_pulls(self._get_connector_metadata().plan)

    def get_transfer_results(self, finished_req_ids: set[str]) -> Any:
        assert self._worker is not None
        report = self._worker.report()
        return KVConnectorTransferResults(
            finished_sending=report.released,
            finished_recving=report.pulls_ended,
            failed_recving=report.pulls_failed,
        )

    def shutdown(self) -> None:
        if self._worker is not None:
            self._worker.close()

    # Whole requests are pulled between steps, so these have nothing to do.

    def wait_for_layer_load(self, layer_name: str) -> None:
        pass

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        pass

    def wait_for_save(self) -> None:
        pass
