"""One of two ranks: the wheel's C++ runtime, OpenSSL and Gloo beside those of torch and Python."""

import ssl

import torch
import torch.distributed as dist

import manyworld as mw

ssl.create_default_context()
dist.init_process_group("manyworld")
rank = dist.get_rank()
for group in (None, dist.new_group(backend="gloo")):
    total = torch.full((1 << 20,), rank + 1.0)
    dist.all_reduce(total, group=group)
    assert total.eq(3).all()

with mw.WorldManager() as manager:
    for backend in ("gloo", "tcp"):
        address = ["127.0.0.1:0"]
        if rank == 0:
            world = manager.join(backend, 0, 2, address[0], backend=backend)
            address = [world.address]
        dist.broadcast_object_list(address)
        if rank == 1:
            world = manager.join(backend, 1, 2, address[0], backend=backend)
        total = torch.full((1 << 20,), rank + 1.0)
        world.all_reduce(total, timeout=60).wait()
        assert total.eq(3).all()
        dist.barrier()
    try:
        manager.join("tcp", 0, 1)
    except mw.NameInUseError:
        print("a C++ exception crossed from the library")
    else:
        raise SystemExit("a name was used twice")
dist.destroy_process_group()
