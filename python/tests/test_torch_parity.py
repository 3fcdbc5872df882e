"""The backend gives the results of torch's gloo on the same seeded inputs."""

import pytest

torch = pytest.importorskip("torch")

from torch_cases import CASES, SIZE, run_all  # noqa: E402
from torch_ranks import init_all, on_all, rank_factory  # noqa: E402

# Counting, unlike `is_available`, leaves CUDA usable in forked children.
needs_gpu = pytest.mark.skipif(torch.cuda.device_count() == 0, reason="torch has no GPU here")


def results_of(backend, device, folder):
    with rank_factory() as start:
        ranks = [start() for _ in range(SIZE)]
        if device != "cpu":
            on_all(ranks, torch.cuda.set_device, device)
        init_all(ranks, f"file://{folder}/store", backend)
        return on_all(ranks, run_all, device)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return results_of("gloo", "cpu", tmp_path_factory.mktemp("gloo"))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda:0", marks=needs_gpu)])
def actual(request, tmp_path_factory):
    return results_of("manyworld", request.param, tmp_path_factory.mktemp("manyworld"))


@pytest.mark.parametrize("name", CASES)
def test_same_results_as_gloo(name, actual, expected):
    if name not in expected[0]:
        pytest.skip("the case ran, but this torch's gloo has no result to compare with")
    for ours, theirs in zip(actual, expected, strict=True):
        if isinstance(theirs[name], str):
            assert ours[name] == theirs[name]
        else:
            torch.testing.assert_close(ours[name], theirs[name], rtol=1e-9, atol=1e-9)
