"""Runs imagenet_elastic/minimal.py on several ranks, forked so that torch is imported only once.

python minimal_ranks.py SCRIPT FLAGS...    leaves a checkpoint for each case in the working folder
"""

import multiprocessing
import os
import runpy
import signal
import socket
import sys

import torch

script = runpy.run_path(sys.argv[1])["main"].__globals__


def run_rank(rank, name, stop_at):
    os.environ["RANK"] = str(rank)
    load_shard = script["load_shard"]

    def load_and_warn(data, step, batch_size):
        if step == stop_at and rank == 1:  # the others must hear of it from this one
            signal.raise_signal(signal.SIGTERM)
        return load_shard(data, step, batch_size)

    script["load_shard"] = load_and_warn
    script["main"]([*sys.argv[2:], "--checkpoint", name])


def launch(ranks, name, stop_at=None):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(WORLD_SIZE=str(ranks), TORCHELASTIC_RUN_ID=name)
    fork = multiprocessing.get_context("fork")
    workers = [
        fork.Process(target=run_rank, args=(rank, name, stop_at), daemon=True)
        for rank in range(ranks)
    ]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join(200)
        assert worker.exitcode == (0 if stop_at is None else 143)


launch(3, "uninterrupted.pt")
launch(3, "resumed.pt", stop_at=3)
launch(3, "resumed.pt")

# Without BatchNorm's statistics, the shards of a batch add up to the batch.
torch.nn.BatchNorm2d.forward = lambda self, features: features + self.bias[:, None, None]
launch(1, "alone.pt")
launch(3, "resized.pt", stop_at=3)
launch(2, "resized.pt")
