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

sys.path[0] = str(Path(__file__).parents[1])

import torch
import torchvision

from support import load_script
from support.tiny_model import tiny_model

train = load_script("imagenet_elastic/train.py")
dataset_class = sys.modules["image_folder"].PictureDataset
torchvision.models.get_model = functools.partial(tiny_model, norm="NO_NORM" not in os.environ)
rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
real_step, real_read, real_save = train.Trainer.step, dataset_class.__getitem__, torch.save
images = []


def read(dataset, key):
    path = dataset.path(key[1])
    images.append(path.name)
    if path.parents[1].name == "val":
        with Path("validated").open("a") as file:
            print(path.name, file=file)
    return real_read(dataset, key)


def step(trainer, number, *rest):
    wanted = int(os.environ.get("FAULT_WORLD", 0))
    if wanted and (number == 7 or world != wanted) and not Path("go").exists():
        if world == wanted:
            Path(f"waiting-{os.getpid()}").touch()
        while not (Path("go").exists() or trainer.cluster.signalled):
            time.sleep(0.05)
    images.clear()
    real_step(trainer, number, *rest)
    record = {"step": number, "rank": rank, "world": world, "pid": os.getpid(), "time": time.time()}
    with Path("steps.jsonl").open("a") as file:
        print(json.dumps({**record, "images": images}), file=file)


def save(state, file, **options):
    if Path(f"die-while-saving-{os.getpid()}").exists() and state["step"] == 9:
        file.write(b"the first half")
        file.flush()
        os.kill(os.getpid(), signal.SIGKILL)
    real_save(state, file, **options)


if rank == 1 and Path("go").exists():
    time.sleep(2)  # a rank that comes back late must not meet its dead peer's address
train.Trainer.step, dataset_class.__getitem__, torch.save = step, read, save
train.main()
