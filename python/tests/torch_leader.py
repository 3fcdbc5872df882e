"""A plain torch.distributed script: rank 0 receives from two senders, and logs it."""

import os
import time

import torch
import torch.distributed as dist

dist.init_process_group("manyworld")
if dist.get_rank() == 0:
    with open(os.environ["LEADER_LOG"], "w", buffering=1) as log:
        message = torch.empty(2, dtype=torch.int64)
        while True:
            for sender in (1, 2) if os.environ["LEADER_SOURCE"] == "rank" else (None,):
                try:
                    dist.recv(message, sender)
                    print(*message.tolist(), file=log)
                except dist.DistBackendError as error:
                    print("lost", error.__cause__.rank, file=log)
else:
    for step in range(10**6):
        dist.send(torch.tensor([os.getpid(), step]), 0)
        time.sleep(0.01)
