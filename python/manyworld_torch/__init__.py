"""Registers the torch.distributed backend "manyworld". `import torch` calls it as an entry point.

It is outside the package `manyworld`, and imports that only when a group is made, since any
exception here would break `import torch` for the whole environment.
"""

from __future__ import annotations

import logging
from typing import Any


def _create_group(description: Any, options: Any) -> Any:
    from manyworld._torch_job import create_group

    return create_group(description, options)


def register() -> None:
    """Programs need to call it only where TORCH_DEVICE_BACKEND_AUTOLOAD is 0. It never raises."""
    try:
        import torch.distributed as dist

        if dist.is_available():
            dist.Backend.register_backend(
                "manyworld", _create_group, extended_api=True, devices=["cpu", "cuda"]
            )
    except Exception as error:
        logging.getLogger("manyworld").warning(
            "the torch.distributed backend manyworld could not be registered: %r", error
        )
