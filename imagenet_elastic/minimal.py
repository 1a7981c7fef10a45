"""Elastic training in one file: a run that survives a stop, and a change in the cluster's size.

python minimal.py DIR --image-size 32 --epochs 4
torchrun --standalone --nproc-per-node 2 minimal.py DIR    # stop it, then resume with 3

DIR holds train/<class>/ and val/<class>/. torchrun starts several processes and gives each a
number from 0 up, its rank. Each rank trains on its own part of every batch, called its shard.

The idea: the step number says exactly where a run is. The order of the images, their crops and the
learning rate all follow from it. So a resumed run ends with an uninterrupted run's weights, bit for
bit on a CPU. With another number of ranks it sees the same batches; only BatchNorm, which takes its
statistics from a shard, can tell the difference.
"""

from __future__ import annotations

import argparse
import hashlib
import math
import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader, default_collate
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.models.resnet import BasicBlock


def load_folders(root: Path, size: int) -> tuple[ImageFolder, ImageFolder]:
    to_floats = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    augment = [T.RandomResizedCrop(size, scale=(0.5, 1)), T.RandomHorizontalFlip()]
    centre = [T.Resize(round(size * 8 / 7)), T.CenterCrop(size)]
    train_set = ImageFolder(root / "train", T.Compose(augment + to_floats))
    val_set = ImageFolder(root / "val", T.Compose(centre + to_floats))
    if unshared := set(train_set.classes) ^ set(val_set.classes):  # the labels would not line up
        raise ValueError(f"only one of train/ and val/ has the class {min(unshared)}")
    return train_set, val_set


def create_model(num_classes: int) -> nn.Module:
    """A ResNet small enough for a laptop. For photographs, return one of torchvision's instead."""
    layers = [nn.Conv2d(3, 32, 3, stride=2, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()]
    for inputs, outputs in [(32, 32), (32, 64), (64, 128)]:
        shortcut = nn.Conv2d(inputs, outputs, kernel_size=1, stride=2)
        layers.append(BasicBlock(inputs, outputs, stride=2, downsample=shortcut))
    head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, num_classes)]
    return nn.Sequential(*layers, *head)


def load_shard(data: ImageFolder, step: int, batch_size: int) -> tuple[Tensor, Tensor]:
    """This rank's images and labels at a step. The batch is the same at any number of ranks."""
    epoch, batch = divmod(step, len(data) // batch_size)
    order = torch.randperm(len(data), generator=torch.Generator().manual_seed(epoch))
    indices = order[batch * batch_size : (batch + 1) * batch_size].tolist()
    samples = []
    for index in indices[dist.get_rank() :: dist.get_world_size()]:  # the world is all the ranks
        torch.default_generator.manual_seed(epoch * len(data) + index)  # the same crop on any rank
        samples.append(data[index])
    return default_collate(samples)


def train(model: nn.Module, data: ImageFolder, args: argparse.Namespace, device: str) -> None:
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9, weight_decay=1e-4)
    job = describe_job(data, args)
    first_step = resume(model, optimizer, job, args.checkpoint)
    total_steps = args.epochs * (len(data) // args.batch_size)
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())  # a scheduler's warning before it kills

    model.train()
    for step in range(first_step, total_steps):
        images, labels = load_shard(data, step, args.batch_size)
        cosine = (1 + math.cos(math.pi * step / total_steps)) / 2
        optimizer.param_groups[0]["lr"] = args.lr * cosine
        loss = F.cross_entropy(model(images.to(device)), labels.to(device), reduction="sum")
        optimizer.zero_grad()
        (loss / args.batch_size).backward()  # every image weighs the same, even in uneven shards
        for parameter in model.parameters():  # the job of DistributedDataParallel in train.py
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad)  # sums over the ranks
        optimizer.step()

        # The signal reaches the ranks at different times, but they must stop at the same step.
        stopping = torch.tensor(int(stop.is_set()))
        dist.all_reduce(stopping)
        done = step + 1
        if stopping or done % args.checkpoint_steps == 0 or done == total_steps:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
            save({**state, "step": done, "job": job}, args.checkpoint)
            report(f"step {done}/{total_steps}  loss {loss.item() / len(labels):.3f}  saved")
        if stopping:
            raise SystemExit(143)  # not 0, or the scheduler would think that the job is done
    signal.signal(signal.SIGTERM, signal.SIG_DFL)


def describe_job(data: ImageFolder, args: argparse.Namespace) -> dict:
    """What must stay the same for a step to mean the same batch at the same learning rate."""
    files = [(os.path.relpath(path, data.root), Path(path).stat().st_size) for path, _ in data.imgs]
    flags = {name: getattr(args, name) for name in ("image_size", "epochs", "batch_size", "lr")}
    return {"data": hashlib.sha256(repr(files).encode()).hexdigest(), **flags}


def save(state: dict, path: Path) -> None:
    """Write, then rename: a kill leaves the old checkpoint or the new one, never half of one."""
    if dist.get_rank() == 0:
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, f"{path}.tmp")
        Path(f"{path}.tmp").replace(path)
    dist.barrier()  # wait for rank 0: if another rank stopped first, torchrun would end it


def resume(model: nn.Module, optimizer: torch.optim.Optimizer, job: dict, path: Path) -> int:
    """The step to continue from. Rank 0 reads the checkpoint for all, so they cannot disagree."""
    message = [torch.load(path, "cpu") if dist.get_rank() == 0 and path.exists() else None]
    dist.broadcast_object_list(message, src=0)
    if (saved := message[0]) is None:
        return 0
    if changed := [name for name in job if job[name] != saved.get("job", {}).get(name)]:
        advice = "delete it, or name another --checkpoint"
        raise FileExistsError(f"{path} is from a run with different {changed[0]}; {advice}")
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    report(f"resuming {path} at step {saved['step']}")
    return saved["step"]


@torch.no_grad()
def validate(model: nn.Module, data: ImageFolder, device: str) -> float:
    """Top-1 accuracy in percent. One rank does it all: DistributedSampler would repeat images."""
    model.eval()
    hits = 0
    for images, labels in DataLoader(data, batch_size=64):
        predictions = model(images.to(device)).argmax(1).cpu()
        hits += int((predictions == labels).sum())
    return 100 * hits / len(data)


def report(line: str) -> None:
    if dist.get_rank() == 0:
        print(line, flush=True)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(usage="%(prog)s DIR [options]", allow_abbrev=False)
    flag = parser.add_argument
    flag("data", type=Path, metavar="DIR", help="holds train/<class>/ and val/<class>/")
    flag("--image-size", type=int, default=64, help="side of the input, in pixels")
    flag("--epochs", type=int, default=10, help="passes over the training set")
    flag("--batch-size", type=int, default=32, help="images per step, over all ranks")
    flag("--lr", type=float, default=0.05, help="peak learning rate")
    flag("--checkpoint", type=Path, default="minimal.pt", help="on a disk that every machine sees")
    flag("--checkpoint-steps", type=int, default=50, help="steps between two saves")
    args = parser.parse_args(argv)
    if not all(n > 0 for n in (args.image_size, args.epochs, args.lr, args.checkpoint_steps)):
        parser.error("--image-size, --epochs, --lr and --checkpoint-steps must be above 0")
    try:
        train_set, val_set = load_folders(args.data, args.image_size)
    except (OSError, ValueError) as error:
        parser.error(f"cannot use {args.data}: {error}")
    ranks = int(os.environ.get("WORLD_SIZE", 1))
    if not 2 * ranks <= args.batch_size <= len(train_set):  # BatchNorm needs two images on a rank
        parser.error(f"--batch-size must be from {2 * ranks} to {len(train_set)}")

    device, backend = "cpu", "gloo"
    if torch.cuda.is_available():
        device, backend = "cuda", "cpu:gloo,cuda:nccl"
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))  # the rank within its machine
    if dist.is_torchelastic_launched():
        dist.init_process_group(backend)
    else:
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)

    torch.manual_seed(0)
    model = create_model(len(train_set.classes)).to(device)
    try:
        train(model, train_set, args, device)
        if dist.get_rank() != 0:
            return {}
        top1 = validate(model, val_set, device)
    except OSError as error:  # an unreadable image, a full disk, or another run's checkpoint
        parser.error(str(error))
    finally:
        dist.destroy_process_group()
    print(f"top-1 {top1:.2f}%")
    return {"top1": top1}


if __name__ == "__main__":
    main()
