"""Answers torch's request for a group: finds its job, and gives its backend the right wrapper."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch.distributed as dist

from ._core import options_from_env
from ._torch_adapter import AdaptedGroup
from ._torch_backend import Backend
from ._torch_description import Description, describe
from ._torch_features import PYTHON_BACKENDS, WHOLE_WORKS
from ._torch_group import Group
from ._torch_job import Job, process
from ._torch_work import torch_error
from .errors import Error


def _launchers_job(rank: int, size: int) -> str | None:
    """The job id of a default group with this rank and size."""
    # The init method has no bearing on the id, and this one needs no variables.
    return options_from_env("store://torch", rank=rank, size=size).get("job")


def _is_default(request: Any) -> bool:
    """Tells the default group from a free-standing one. All of its members must find the same."""
    if purpose := getattr(request, "group_desc", ""):
        return bool(purpose == "default_pg")
    # An older torch does not say. It numbers its own groups, and programs name theirs.
    return bool(request.group_id.isdigit())


def _is_subgroup(request: Any, store: Any) -> bool:
    ranks = request.global_ranks_in_group
    return bool(ranks) and store is dist.distributed_c10d._get_default_store()


def _create_backend(request: Any, description: Description, pg_options: Any) -> Backend:
    if pg_options is not None and not isinstance(pg_options, Mapping):
        raise TypeError(
            "pg_options of the backend manyworld must be a dict of a world's options, "
            f"not {type(pg_options).__name__}"
        )
    options = dict(pg_options or {})
    # torch has put two prefixes on the store that it was given: the group's name, then the device.
    own_store = request.store.underlying_store
    given_store = own_store.underlying_store
    job = None
    try:
        if _is_subgroup(request, given_store):
            job = process.jobs.get(given_store)
            if job is None:  # The default group has another backend.
                options.setdefault("job", _launchers_job(dist.get_rank(), dist.get_world_size()))
                job = process.jobs[given_store] = Job(given_store, options)
            return job.make_subgroup(description, options)
        is_default = _is_default(request)
        if is_default:
            options.setdefault("job", _launchers_job(description.rank, description.size))
        # Only their names tell two free-standing groups on one store apart.
        job = process.jobs[own_store] = Job(given_store if is_default else own_store, options)
        return job.make_first_group(description, is_default)
    except BaseException as error:
        if job is not None:
            job.close_if_empty()
        if isinstance(error, Error):
            raise torch_error(error) from error
        raise


def create_group(request: Any, pg_options: Any) -> Backend | dist.ProcessGroup:
    """What torch calls for `init_process_group`, `new_group` and a free-standing group.

    Given a ProcessGroup, torch makes none of the group's other backends.
    """
    description = describe(request)
    if description.mixed and not PYTHON_BACKENDS:
        logging.getLogger("manyworld").warning(
            "before torch 2.14.1, a group that names manyworld for one device uses it for all"
        )
        description = replace(description, mixed=False, serves_cuda=True)
    backend = _create_backend(request, description, pg_options)
    if description.mixed:
        return backend
    group = (Group if WHOLE_WORKS else AdaptedGroup)(backend, request.store.underlying_store)
    group.bound_device_id = description.bound_device
    return group
