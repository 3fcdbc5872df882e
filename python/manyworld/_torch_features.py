"""What the installed torch allows, found by trying, and the switches that it has no API for."""

from __future__ import annotations

import inspect
from typing import TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch._C._dynamo import eval_frame

_Class = TypeVar("_Class", bound=type)


def _allows_python_backends() -> bool:
    try:
        type("Probe", (Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


def _forwards_to_python_works() -> bool:
    probe = type("Probe", (dist.Work,), {"is_completed": lambda _: True})
    return dist.Work.is_completed(probe())


#: A Backend can be written in Python. From torch 2.14.1.
PYTHON_BACKENDS = _allows_python_backends()
#: And its works keep `is_completed`, `result` and `source_rank` on their way through C++.
WHOLE_WORKS = PYTHON_BACKENDS and _forwards_to_python_works()

#: Each is true while something needs to see calls pass through torch's dispatcher.
is_profiling = torch.autograd._profiler_enabled  # type: ignore[attr-defined, unused-ignore]
count_dispatch_modes = torch._C._len_torch_dispatch_stack
registers_works = torch._C._distributed_c10d._allow_inflight_collective_as_graph_input  # type: ignore[attr-defined, unused-ignore]


def untraced(cls: _Class) -> _Class:
    """Keeps `torch.compile` out of a class's methods, which C++ can call inside a compiled model.

    `torch.compiler.disable` would import the compiler, which takes seconds, and slow every call.
    """
    skip = eval_frame._FrameAction.SKIP
    for method in vars(cls).values():
        if inspect.isfunction(method):
            strategy = eval_frame._FrameExecStrategy(skip, skip)
            eval_frame.set_code_exec_strategy(method.__code__, strategy)
    return cls
