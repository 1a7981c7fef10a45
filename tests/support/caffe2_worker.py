"""caffe2_port/train.py, fed the batches that real Caffe2 was given for the recorded CASE."""

import os
import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1])]

import torch

from support import load_script

train = load_script("caffe2_port/train.py")


def recorded_batches(run, steps, _device):
    from support.caffe2 import recorded, seeded_batch

    meta, args = recorded(os.environ["CASE"])[0], run.args
    for step in steps:
        name = f"step{step - meta['first_iteration']}"
        batch = seeded_batch(meta["seed"], name, args.batch_size, args.image_size, args.num_labels)
        pixels, labels = (torch.tensor(part).chunk(args.num_devices)[run.rank] for part in batch)
        yield (pixels.float() - 128) / 128, labels.long()


if __name__ in ("__main__", "__mp_main__"):  # the second is a spawned device
    train.training_batches = recorded_batches
if __name__ == "__main__":
    train.main()
