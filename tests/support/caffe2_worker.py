"""caffe2_port/train.py, fed the batches that real Caffe2 was given for the recorded CASE.

The checkpoint of the first step is kept as first.pt.
"""

import os
import shutil
import sys
from pathlib import Path

sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[2])]

import torch

from support.caffe2 import data, recorded, script, seeded_batch


def recorded_batches(self, steps):
    meta, args, rank = recorded(os.environ["CASE"])[0], self.args, script.rank()
    for step in steps:
        if step == meta["first_iteration"] + 1 and rank == 0:
            shutil.copy(args.file_store_path / f"{args.save_model_name}_{step}.pt", "first.pt")
        name = f"step{step - meta['first_iteration']}"
        batch = seeded_batch(meta["seed"], name, args.batch_size, args.image_size, args.num_labels)
        pixels, labels = (torch.tensor(part).chunk(args.num_gpus)[rank] for part in batch)
        yield (pixels.float() - 128) / 128, labels.long()


if __name__ in ("__main__", "__mp_main__"):  # the second is a spawned device
    data.Data.training_batches = recorded_batches
if __name__ == "__main__":
    script.main()
