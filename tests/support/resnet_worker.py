"""Run lightning_resnet jobs with torchrun's variables, but forked, so that imports are paid once.

The argument is a JSON file of {name: [ranks, flags, step]}. Within that step, if there is one,
rank 1 alone gets SIGTERM. The ranks print to NAME.out and NAME.err; NAME.json gets their statuses.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from support import free_port
from support.resnet import script


def run_rank(name, rank, flags, sigterm_step):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    for stream, suffix in ((sys.stdout, "out"), (sys.stderr, "err")):
        with Path(f"{name}.{suffix}").open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    steps = []

    def count(*_):
        steps.append(1)
        if rank == 1 and len(steps) == sigterm_step:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_pre_hook(count)
    script.main(flags)


def run_job(name, ranks, flags, sigterm_step):
    os.environ.update(TORCHELASTIC_RUN_ID=name, GROUP_RANK="0")
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=run_rank, args=(name, n, flags, sigterm_step)) for n in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=120)
        process.kill()
    Path(f"{name}.json").write_text(json.dumps([process.exitcode for process in processes]))


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        run_job(name, *job)
