"""A KV connector for vLLM's disaggregated prefill. See docs/vllm.md."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ._connector import ManyworldConnector

__all__ = ["ManyworldConnector"]


def __getattr__(name: str) -> object:
    # Only that class needs vLLM, so the other modules can be imported without it.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from ._connector import ManyworldConnector

    return ManyworldConnector
