"""Real torch tensors through the API, the torch.distributed backend and the pool.

Usage: torch_checks.py cuda|cpu PART[,PART...]

With `cpu` the same steps run, but for the capture of a CUDA graph. This process only forks the
ranks, and never starts CUDA itself.
"""

import contextlib
import importlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from datetime import timedelta
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import manyworld as mw
from manyworld.serving import Pool, Replica

ON_GPU = sys.argv[1] == "cuda"
PATIENCE = 120
KILLED = -signal.SIGKILL
LARGE = 1 << 20
forking = multiprocessing.get_context("fork")


def start(function, *arguments):
    process = forking.Process(target=function, args=arguments, name=function.__name__, daemon=True)
    process.start()
    return process


def expect_exit(process, code=0, *, others=()):
    """Fails early if one of `others`, which `process` needs, fails first."""
    running = [process, *others]
    while process.exitcode is None:
        assert wait([each.sentinel for each in running], PATIENCE), f"{process.name} hangs"
        running = [each for each in running if each.exitcode is None]
        assert not any(each.exitcode for each in others), "another process has failed"
    assert process.exitcode == code, f"{process.name} ended with {process.exitcode}"


def die():
    os.kill(os.getpid(), signal.SIGKILL)


@contextlib.contextmanager
def reserved_address():
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{holder.getsockname()[1]}"


@contextlib.contextmanager
def expect_error(kind):
    try:
        yield
    except kind:
        return
    raise AssertionError(f"no {kind.__name__} was raised")


def choose_device(rank, for_nccl):
    """NCCL's ranks get a GPU each, or pose as different hosts."""
    torch.set_num_threads(1)
    if not ON_GPU:
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if for_nccl and gpus == 1:
        os.environ["NCCL_HOSTID"] = f"rank{rank}"
    return torch.device("cuda", rank % gpus if for_nccl else 0)


def make_current(device):
    if ON_GPU:
        torch.cuda.set_device(device)


@contextlib.contextmanager
def side_stream():
    """A stream that is ordered with the current one only at its start and its end."""
    if not ON_GPU:
        yield
        return
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        yield
    torch.cuda.current_stream().wait_stream(stream)


def delay_stream():
    """Holds the current stream for about 0.1 s, so that whatever ignores its order goes wrong."""
    if ON_GPU:
        torch.cuda._sleep(200_000_000)


def seeded(seed, shape, device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(0, 100, shape, generator=generator).to(dtype).to(device)


def written_late(seed, device):
    """Zeros, until the current stream gets to the real values."""
    values = seeded(seed, (LARGE,), device)
    tensor = torch.zeros_like(values)
    delay_stream()
    return tensor.copy_(values)


def expect_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


# The API. Each step runs on both ranks, and rank 1 sends.


def dtypes_and_views(world, device):
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.float16, torch.bfloat16, torch.complex64)
    square = seeded(1, (512, 768), device)
    tensors = [seeded(2, (3, 1000), device, dtype) for dtype in dtypes]
    tensors += [square, square.t(), square[::3, 5::2], square[:1].expand(9, -1), square[:0]]
    if world.rank == 1:
        world.send(tensors, 0).wait()
        world.send(square, 0).wait()
        return
    expect_equal([each.torch() for each in world.recv(1).wait().tensors], tensors)
    transposed = torch.zeros(768, 512, device=device).t()
    world.recv_into(transposed, 1).wait()
    expect_equal(transposed, square)


def many_tensors_and_blocks(world, device):
    cache = seeded(3, (1024, 8192), device)
    pages = list(range(1, 1024, 3))
    if world.rank == 1:
        world.send(list(cache), 0).wait()
        world.send(mw.blocks(cache, pages), 0).wait()
        return
    expect_equal(torch.stack([each.torch() for each in world.recv(1).wait().tensors]), cache)
    copy, expected = torch.zeros_like(cache), torch.zeros_like(cache)
    expected[pages[::-1]] = cache[pages]
    world.recv_into(mw.blocks(copy, pages[::-1]), 1).wait()
    expect_equal(copy, expected)


def order_of_a_side_stream(world, device):
    with side_stream():
        tensor = written_late(4 + world.rank, device)
        (world.send(tensor, 0) if world.rank == 1 else world.recv_into(tensor, 1)).wait()
    expect_equal(tensor, seeded(5, (LARGE,), device))


def from_torch(spec):
    return torch.empty(spec.shape, dtype=getattr(torch, spec.dtype), device=spec.device)


def dropping_what_a_side_stream_reads(world, device):
    seeds = range(6, 10)
    for allocator in (None, from_torch):
        if world.rank == 1:
            for seed in seeds:
                world.send(seeded(seed, (LARGE,), device), 0).wait()
            continue
        copies = []
        with side_stream():
            for _ in seeds:
                received = world.recv(1, allocator=allocator).wait().tensor.torch()
                delay_stream()
                copies.append(received.clone())
                del received
        expect_equal(copies, [seeded(seed, (LARGE,), device) for seed in seeds])


def receiving_beside_compute(world, device):
    tensor = seeded(14, (LARGE,), device)
    if world.rank == 1:
        world.recv(0).wait()
        world.send(tensor, 0).wait()
        return
    for _ in range(20):
        delay_stream()
    receive = world.recv(1, allocator=from_torch)
    world.send(torch.ones(1), 1).wait()
    received = receive.wait().tensor.torch()
    assert not (ON_GPU and torch.cuda.current_stream().query()), "it waited for the stream"
    expect_equal(received, tensor)


def collectives(world, device):
    inputs = [seeded(10 + rank, (LARGE,), device) for rank in range(2)]
    with side_stream():
        total = written_late(10 + world.rank, device)
        world.all_reduce(total).wait()
    expect_equal(total, inputs[0] + inputs[1])
    gathered = torch.zeros(2, LARGE, device=device)
    world.all_gather(inputs[world.rank], list(gathered)).wait()
    expect_equal(list(gathered), inputs)


def a_message_during_a_capture(world, device):
    tensor = seeded(12, (LARGE,), device)
    if world.rank == 1:
        world.recv(0).wait()
        world.send(tensor, 0).wait()
        return
    buffer = torch.zeros_like(tensor)
    expected = tensor * 2
    receive = world.recv_into(buffer, 1)

    def let_the_message_come():
        world.send(torch.ones(1), 1).wait()
        receive.wait()

    if ON_GPU:
        graph = torch.cuda.CUDAGraph()
        with mw.pause_gpu(str(device)), torch.cuda.graph(graph):
            doubled = buffer * 2
            let_the_message_come()
            with expect_error(mw.InvalidArgumentError):
                world.send(doubled, 1).wait()
        graph.replay()
    else:
        let_the_message_come()
        doubled = buffer * 2
    expect_equal(doubled, expected)


API_STEPS = (
    dtypes_and_views,
    many_tensors_and_blocks,
    order_of_a_side_stream,
    dropping_what_a_side_stream_reads,
    receiving_beside_compute,
    collectives,
    a_message_during_a_capture,
)


def api_rank(rank, address, backend, is_replacement=False):
    device = choose_device(rank, backend == "nccl")
    make_current(device)
    with mw.WorldManager() as manager:
        world = manager.join(
            "api", rank, 2, address, backend=backend, device=str(device), timeout=PATIENCE
        )
        world.wait_ready().wait()
        if is_replacement:
            world.send(seeded(13, (LARGE,), device), 0).wait()
            return
        for step in API_STEPS:
            step(world, device)
        if rank == 1:
            world.recv(0).wait()
            die()
        if ON_GPU:
            route = {"auto": "cuda_ipc", "nccl": "nccl", "tcp": None}[backend]
            peer = world.status().peers[0]
            assert peer.gpu_route == route, peer.gpu_route_reason
        unanswered = world.recv_into(torch.zeros(LARGE, device=device), 1)
        world.send(torch.ones(1), 1).wait()
        with expect_error(mw.PeerLostError):
            unanswered.wait()
        world.wait_ready().wait()
        expect_equal(world.recv(1).wait().tensor.torch(), seeded(13, (LARGE,), device))


def check_api():
    for backend in ("auto", "nccl", "tcp") if ON_GPU else ("auto",):
        with reserved_address() as address:
            survivor = start(api_rank, 0, address, backend)
            expect_exit(start(api_rank, 1, address, backend), KILLED, others=[survivor])
            expect_exit(start(api_rank, 1, address, backend, True), others=[survivor])
            expect_exit(survivor)
        print(f"The API with the backend {backend}: {len(API_STEPS)} steps, a kill and a rejoin")


# The backend of torch.distributed.


def distributed_calls(rank, device):
    inputs = [seeded(20 + each, (LARGE,), device) for each in range(2)]
    with side_stream():
        tensor = written_late(20 + rank, device)
        dist.send(tensor, 0) if rank == 1 else dist.recv(tensor, 1)
        total = written_late(20 + rank, device)
        dist.all_reduce(total)
    expect_equal([tensor, total], [inputs[1], inputs[0] + inputs[1]])
    gathered = torch.zeros(2 * LARGE, device=device)
    dist.all_gather_into_tensor(gathered, inputs[rank])
    expect_equal(gathered, torch.cat(inputs))
    share = torch.zeros(LARGE, device=device)
    dist.reduce_scatter_tensor(share, gathered)
    expect_equal(share, 2 * inputs[rank])


def average_then_copy(_, bucket):
    """A hook whose `then` runs a kernel."""
    summed = dist.all_reduce(bucket.buffer(), async_op=True).get_future()
    return summed.then(lambda future: future.value()[0] / 2)


def gradients_of_ddp(rank, device):
    """The values are small whole numbers, so the sums are exact in any order."""
    batches = [seeded(30 + each, (8, 256), device) for each in range(2)]
    expected = (torch.cat(batches).sum(0) / 2).expand(256, -1)
    for hook in (None, average_then_copy):
        with side_stream():
            model = DistributedDataParallel(torch.nn.Linear(256, 256, bias=False, device=device))
            if hook:
                model.register_comm_hook(None, hook)
            for _ in range(3):
                model.zero_grad()
                loss = model(batches[rank]).sum()
                delay_stream()
                loss.backward()
                expect_equal(model.module.weight.grad, expected)


def distributed_rank(rank, store, for_nccl, is_replacement=False):
    device = choose_device(rank, for_nccl)
    os.environ.update(
        LOCAL_RANK=str(device.index or 0), MANYWORLD_TIMEOUT=str(PATIENCE), GLOO_SOCKET_IFNAME="lo"
    )
    dist.init_process_group(
        "manyworld", f"file://{store}", timedelta(seconds=PATIENCE), world_size=2, rank=rank
    )
    make_current(device)  # After the init, as most programs do.
    if not is_replacement:
        distributed_calls(rank, device)
        gradients_of_ddp(rank, device)
        dist.barrier()
        if rank == 1:
            dist.recv(torch.ones(1), 0)
            die()
        dist.send(torch.ones(1), 1)
        with expect_error(dist.DistBackendError):
            dist.all_reduce(torch.ones(LARGE, device=device))
        mw.regroup()
    dist.barrier()  # The replacement's first collective counts as its regroup.
    distributed_calls(rank, device)
    dist.destroy_process_group()


def check_backend():
    if not ON_GPU:  # Saves each rank seconds, but could start CUDA before the fork.
        importlib.import_module("torch._dynamo")
    for for_nccl in (False, True) if ON_GPU else (False,):
        with tempfile.TemporaryDirectory() as folder:
            setup = (f"{folder}/store", for_nccl)
            survivor = start(distributed_rank, 0, *setup)
            expect_exit(start(distributed_rank, 1, *setup), KILLED, others=[survivor])
            replacement = start(distributed_rank, 1, *setup, True)
            expect_exit(survivor, others=[replacement])
            expect_exit(replacement)
        on = "as hosts of their own" if for_nccl else "on one device"
        print(f"torch.distributed with ranks {on}: calls, DDP, a kill and a regroup")


# The pool.


def replica(address, backend, number, dies_after):
    device = choose_device(number, backend == "nccl")
    make_current(device)
    served = []

    def handle(request):
        served.append(request.id)
        if len(served) == dies_after:
            die()
        tensor = request.tensor.torch()
        assert tensor.device == device
        delay_stream()
        return tensor * 3

    Replica(address, backend=backend, device=str(device), timeout=PATIENCE).run(handle)


def leader(address, backend):
    device = choose_device(0, backend == "nccl")
    make_current(device)
    seeds = range(40, 52)
    with Pool(address, backend=backend, device=str(device), timeout=PATIENCE) as pool:
        with side_stream():
            replies = [pool.submit(written_late(seed, device), timeout=PATIENCE) for seed in seeds]
        for seed, reply in zip(seeds, replies, strict=True):
            expect_equal(reply.wait().tensor.torch(), seeded(seed, (LARGE,), device) * 3)


def check_pool():
    for backend in ("auto", "nccl") if ON_GPU else ("auto",):
        with reserved_address() as address:
            leading = start(leader, address, backend)
            expect_exit(start(replica, address, backend, 1, 4), KILLED, others=[leading])
            successor = start(replica, address, backend, 2, None)
            expect_exit(leading, others=[successor])
            successor.kill()
            successor.join()
        print(f"A pool with the backend {backend}: every reply is right, though a replica died")


if __name__ == "__main__":
    print(f"Python {sys.version.split()[0]}, torch {torch.__version__}, tensors on {sys.argv[1]}")
    for part in sys.argv[2].split(","):
        {"api": check_api, "backend": check_backend, "pool": check_pool}[part]()
