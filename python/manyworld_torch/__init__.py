"""Registers the torch.distributed backend "manyworld". `import torch` calls it as an entry point.

It is outside the package `manyworld`, and imports that only when a group is made, since any
exception here would break `import torch` for the whole environment.
"""

from __future__ import annotations

import logging
from typing import Any

_OLDEST_TORCH = (2, 8)


def _create_group(request: Any, options: Any) -> Any:
    import torch

    if tuple(int(part) for part in torch.__version__.split(".")[:2]) < _OLDEST_TORCH:
        raise RuntimeError(
            "the backend manyworld needs torch {}.{} or newer, ".format(*_OLDEST_TORCH)
            + f"and this is torch {torch.__version__}"
        )

    from manyworld._torch_creator import create_group

    return create_group(request, options)


def register() -> None:
    """Programs need to call it only where TORCH_DEVICE_BACKEND_AUTOLOAD is 0. It never raises."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            # Its groups take CUDA tensors too. But parts of torch, such as ShardedTensor, start
            # CUDA for any backend but gloo that says so here.
            dist.Backend.register_backend(
                "manyworld", _create_group, extended_api=True, devices=["cpu"]
            )
    except Exception as error:
        logging.getLogger("manyworld").warning(
            "the torch.distributed backend manyworld could not be registered: %r", error
        )
