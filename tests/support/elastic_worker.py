"""imagenet_elastic/train.py with a tiny model, a record of the images it reads, and cues.

With FAULT_WORLD set, the job waits before step 7 at that world size until the file `go` appears,
so that a fault lands at a known place. At any other size it waits for the missing node.
"""

import functools
import json
import os
import signal
import sys
import time
from pathlib import Path

sys.path[:1] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2])]

import torch
import torchvision
from torch.optim.optimizer import register_optimizer_step_post_hook

from support import load_script
from support.tiny_model import tiny_model

train = load_script("imagenet_elastic/train.py")
torchvision.models.get_model = functools.partial(tiny_model, norm="NO_NORM" not in os.environ)
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
real_rate, real_read, real_save = train.learning_rate, train.ImageFiles.__getitem__, torch.save
current = {"step": None, "images": []}


def read(dataset, index):
    path = dataset.split.paths()[index]
    current["images"].append(path.name)
    if path.parents[1].name == "val" and current["step"] is not None:
        with Path("validated").open("a") as file:
            print(path.name, file=file)
    return real_read(dataset, index)


def wait_for_go_or_sigterm():
    signals, handler = [], signal.getsignal(signal.SIGTERM)
    signal.signal(signal.SIGTERM, lambda *given: signals.append(handler(*given)))
    if world == int(os.environ["FAULT_WORLD"]):
        Path(f"waiting-{os.getpid()}").touch()
    while not (Path("go").exists() or signals):
        time.sleep(0.05)
    signal.signal(signal.SIGTERM, handler)


def learning_rate(args, step, steps_per_epoch):
    """The loop asks for it before each step, and again for the log."""
    wanted = int(os.environ.get("FAULT_WORLD", 0))
    is_cue = wanted and (step == 7 or world != wanted) and step != current["step"]
    if is_cue and not Path("go").exists():
        wait_for_go_or_sigterm()
    current.update(step=step, images=[])
    return real_rate(args, step, steps_per_epoch)


def record_step(*_):
    record = {**current, "rank": rank, "world": world, "pid": os.getpid(), "time": time.time()}
    with Path("steps.jsonl").open("a") as file:
        print(json.dumps(record), file=file)


def save(state, file, **options):
    if Path(f"die-while-saving-{os.getpid()}").exists() and state["step"] == 9:
        file.write(b"the first half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    real_save(state, file, **options)


if rank == 1 and Path("go").exists():
    time.sleep(2)  # a rank that comes back late must not meet its dead peer's address
train.learning_rate, train.ImageFiles.__getitem__, torch.save = learning_rate, read, save
register_optimizer_step_post_hook(record_step)
train.main()
