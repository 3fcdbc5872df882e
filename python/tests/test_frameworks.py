"""Pipelining, FSDP2, transformers' tensor parallelism and accelerate give gloo's results."""

import os

import pytest

torch = pytest.importorskip("torch")

import torch.distributed as dist  # noqa: E402
from torch.distributed import pipelining  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import fully_shard  # noqa: E402
from torch.nn.functional import mse_loss  # noqa: E402

from torch_ranks import init_all, on_all  # noqa: E402
from train_recovery import batch, make_block  # noqa: E402

FULL = os.environ.get("MANYWORLD_TEST_FULL") == "1"
STEPS = 2
slow = pytest.mark.skipif(not FULL, reason="it needs MANYWORLD_TEST_FULL=1")


@pytest.fixture
def same_as_gloo(start, tmp_path):
    """Compares the tensors that `function` returns on each rank, and returns them.

    No sum here has more than two terms, so the order of its terms cannot change a bit.
    """

    def run(backend, size, function, args):
        job = {"WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size), "OMP_NUM_THREADS": "1"}
        ranks = [start(RANK=str(r), LOCAL_RANK=str(r), **job) for r in range(size)]
        init_all(ranks, f"file://{tmp_path}/{backend}", backend)
        return on_all(ranks, function, *args)

    def compare(size, function, *args):
        expected, found = (run(backend, size, function, args) for backend in ("gloo", "manyworld"))
        assert all(expected)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        return found

    return compare


def train_pipeline(schedule_name, stages_per_rank):
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    blocks = torch.nn.ModuleList(make_block() for _ in range(stages_per_rank))
    stages = [
        pipelining.PipelineStage(block, n * size + rank, len(blocks) * size, torch.device("cpu"))
        for n, block in enumerate(blocks)
    ]
    kind = getattr(pipelining, schedule_name)
    schedule = kind(stages if stages_per_rank > 1 else stages[0], 4, mse_loss)
    optimizer = torch.optim.SGD(blocks.parameters(), lr=0.1)
    for step in range(STEPS):
        inputs, targets = batch(step)
        optimizer.zero_grad()
        schedule.step(*([inputs] if rank == 0 else []), target=targets)
        optimizer.step()
    return [weight.detach() for weight in blocks.parameters()]


@pytest.mark.parametrize(
    ("schedule", "size", "stages_per_rank"),
    [
        ("Schedule1F1B", 3, 1),
        pytest.param("ScheduleGPipe", 3, 1, marks=slow),
        pytest.param("ScheduleInterleaved1F1B", 2, 2, marks=slow),
        pytest.param("ScheduleInterleavedZeroBubble", 2, 2, marks=slow),
    ],
)
def test_pipelining(same_as_gloo, schedule, size, stages_per_rank):
    same_as_gloo(size, train_pipeline, schedule, stages_per_rank)


def train_sharded(shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("replicate", "shard")[-len(shape) :])
    torch.manual_seed(0)
    model = torch.nn.Sequential(make_block(), make_block())
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        inputs, targets = batch(step * dist.get_world_size() + dist.get_rank())
        optimizer.zero_grad()
        mse_loss(model(inputs), targets).backward()
        optimizer.step()
    return [weight.detach().full_tensor() for weight in model.parameters()]


@pytest.mark.parametrize(("size", "shape"), [(2, (2,)), pytest.param(4, (2, 2), marks=slow)])
def test_fsdp2(same_as_gloo, size, shape):
    same_as_gloo(size, train_sharded, shape)


def generate(model):
    settings = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return list(model.generate(torch.tensor([[5, 9, 13, 7]]), do_sample=False, **settings).logits)


def generate_split(folder):
    from transformers import DistributedConfig, LlamaForCausalLM

    plan = DistributedConfig(tp_plan="auto")
    model = LlamaForCausalLM.from_pretrained(folder, distributed_config=plan)
    weight = model.model.layers[0].mlp.up_proj.weight
    assert weight.to_local().numel() * dist.get_world_size() == weight.numel()
    return generate(model)


def test_transformers_tp_plan(same_as_gloo, start, tmp_path):
    transformers = pytest.importorskip("transformers")
    assert transformers.LlamaForCausalLM  # Imported here once, and not by each rank.
    whole = start().call(save_llama, tmp_path / "model")
    for logits in same_as_gloo(2, generate_split, tmp_path / "model"):
        torch.testing.assert_close(logits, whole)


def save_llama(folder):
    """Returns what the model gives when it is not split."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=2, num_attention_heads=4, **sizes))
    model.save_pretrained(folder)
    return generate(model)


def train_accelerated():
    from accelerate import Accelerator

    backend = dist.get_backend()
    accelerator = Accelerator(cpu=True)
    assert (accelerator.num_processes, dist.get_backend()) == (2, backend)
    torch.manual_seed(accelerator.process_index)
    model = make_block()
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(*batch(0)), batch_size=2)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    assert model.process_group is dist.group.WORLD
    losses = []
    for inputs, targets in loader:
        optimizer.zero_grad()
        loss = mse_loss(model(inputs), targets)
        accelerator.backward(loss)
        optimizer.step()
        losses.append(accelerator.gather(loss.detach()))
    return losses + [weight.detach() for weight in model.parameters()]


def test_accelerate_uses_the_group_that_exists(same_as_gloo):
    pytest.importorskip("accelerate")
    same_as_gloo(2, train_accelerated)
