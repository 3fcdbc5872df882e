"""A sample of PyTorch's own distributed tests. `scripts/test --torch-suite` runs them all."""

import multiprocessing

import pytest

pytest.importorskip("torch")

import pytorch_suite
from pytorch_suite_cases import Outcome

SAMPLE = [
    "test_DistributedDataParallelCPU",
    "test_all_gather_object_default_pg",
    "test_all_reduce_coalesced_group_product",
    "test_all_to_all_single_unequal_split",
    "test_batch_isend_irecv_gloo_tags",
    "test_ddp_buffer_hook_allreduce",
    "test_gather_full_group",
    "test_reduce_scatter_v_cuda",
    "test_send_recv_any_source_torch_profiler",
    "test_sparse_all_reduce_sum",
]


def test_the_sample_passes_with_both_backends(capfd):
    pytest.importorskip("expecttest")  # torch's tests import it.
    runner = multiprocessing.get_context("fork").Process(target=pytorch_suite.main, args=(SAMPLE,))
    runner.start()
    runner.join()
    output = capfd.readouterr().out
    assert runner.exitcode == 0, output
    assert f"With manyworld: {len(SAMPLE)} passed\n" in output


@pytest.mark.parametrize(
    ("gloo", "manyworld", "excepted", "status"),
    [
        ("passed", "passed", False, 0),
        ("passed", "failed", False, 1),
        ("passed", "skipped", False, 1),
        ("passed", "failed", True, 0),
        ("passed", "passed", True, 1),
        ("failed", "failed", False, 0),
    ],
)
def test_only_a_listed_case_may_pass_with_gloo_alone(
    monkeypatch, gloo, manyworld, excepted, status
):
    def run_all(names, backend, jobs):
        verdicts = {"good": "passed", "tried": gloo if backend == "gloo" else manyworld}
        return [(name, Outcome(verdicts[name])) for name in names]

    monkeypatch.setattr(pytorch_suite.cases, "names", lambda: ["good", "tried"])
    monkeypatch.setattr(pytorch_suite, "run_all", run_all)
    monkeypatch.setattr(pytorch_suite, "EXCEPTIONS", {"tried": "a reason"} if excepted else {})
    with pytest.raises(SystemExit) as ended:
        pytorch_suite.main([])
    assert ended.value.code == status
