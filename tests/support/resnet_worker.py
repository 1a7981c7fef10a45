"""Run lightning_resnet jobs with a launcher's variables, but forked, so imports happen once.

The argument is a JSON file of {name: [launcher, ranks, flags, step]}. If a step is given, all ranks
get SIGTERM in it. They print to NAME.out and NAME.err, and NAME.json gets their exit statuses.
"""

import json
import multiprocessing
import os
import signal
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

sys.path[:0] = [str(Path(__file__).resolve().parents[1]), str(Path(__file__).resolve().parents[2])]

from support import free_port
from support.resnet import script


def variables(launcher, rank, ranks):
    if launcher in ("sbatch", "salloc"):  # with srun inside
        slurm = {"PROCID": rank, "LOCALID": rank, "NTASKS": ranks, "NTASKS_PER_NODE": ranks}
        slurm.update(
            STEP_NUM_TASKS=ranks, JOB_NAME="interactive" if launcher == "salloc" else "job"
        )
        return {f"SLURM_{name}": value for name, value in {**slurm, "NODEID": 0}.items()}
    # A cluster's script may export NODE_RANK for torchrun's flag, which need not keep that order.
    sizes = {"WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks, "NODE_RANK": 1}
    return {"RANK": rank, "LOCAL_RANK": rank, "GROUP_RANK": 0, "TORCHELASTIC_RUN_ID": 1, **sizes}


def run_rank(rank, name, launcher, ranks, flags, sigterm_step):
    os.environ.update({key: str(value) for key, value in variables(launcher, rank, ranks).items()})
    for stream, suffix in ((sys.stdout, "out"), (sys.stderr, "err")):
        with Path(f"{name}.{suffix}").open("a") as file:
            os.dup2(file.fileno(), stream.fileno())
    steps = []

    def count(*_):
        steps.append(1)
        if len(steps) == sigterm_step:
            signal.raise_signal(signal.SIGTERM)

    register_optimizer_step_pre_hook(count)
    script.main(flags)


def run_job(name, launcher, ranks, flags, sigterm_step):
    job = (name, launcher, ranks, flags, sigterm_step)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(free_port()))
    fork = multiprocessing.get_context("fork").Process
    processes = [fork(target=run_rank, args=(rank, *job)) for rank in range(ranks)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(timeout=120)
        process.kill()
    Path(f"{name}.json").write_text(json.dumps([process.exitcode for process in processes]))


if __name__ == "__main__":
    for name, job in json.loads(Path(sys.argv[1]).read_text()).items():
        run_job(name, *job)
