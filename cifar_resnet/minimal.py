"""A training job in one file: a small ResNet reaches 80% on CIFAR-10 in one epoch.

python minimal.py
python minimal.py --data-dir DIR --epochs 3

Read it from the top: data, model, training loop, validation. Then come two tricks that make it
fast, which a first reading can skip. minimal_parallel.py shares a loop like this between processes,
and train.py adds what longer runs need, such as checkpoints.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


def load_cifar10(data_dir: Path, train: bool) -> tuple[Tensor, Tensor]:
    """Images (N, 3, 32, 32) as uint8, and labels (N,). It is small enough to hold whole."""
    if (folder := data_dir / "cifar-10-batches-bin").is_dir():  # a label, then 3,072 pixel values
        names = [f"data_batch_{n}.bin" for n in range(1, 6)] if train else ["test_batch.bin"]
        files = [np.fromfile(folder / name, np.uint8).reshape(-1, 3073) for name in names]
        records = torch.tensor(np.concatenate(files))
        return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].long()

    from torchvision.datasets import CIFAR10

    if not (data_dir / "cifar-10-batches-py").is_dir():
        print(f"{data_dir} holds no CIFAR-10; downloading it there", flush=True)
    dataset = CIFAR10(data_dir, train, download=True)
    return torch.tensor(dataset.data).permute(0, 3, 1, 2), torch.tensor(dataset.targets)


def normalise(images: Tensor) -> Tensor:
    """uint8 to floats from -1 to 1, in the memory layout that convolutions are fastest in."""
    return (images / 127.5 - 1).contiguous(memory_format=torch.channels_last)


def random_flip(images: Tensor) -> Tensor:
    """Data augmentation: a mirrored cat is still a cat."""
    flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
    return torch.where(flipped, images.flip(3), images)


def conv_unit(inputs: int, outputs: int, pool: bool = False) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, kernel_size=3, padding=1, bias=False),
        nn.MaxPool2d(2) if pool else nn.Identity(),
        nn.BatchNorm2d(outputs),
        nn.SiLU(),
    )


class Residual(nn.Module):
    """Adds a correction to its input. The sum gives gradients a short path to the early layers."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(conv_unit(width, width), conv_unit(width, width))

    def forward(self, features: Tensor) -> Tensor:
        return features + self.branch(features)


def create_model(num_classes: int) -> nn.Module:
    return nn.Sequential(
        conv_unit(3, 32, pool=True),  # (N, 32, 16, 16)
        Residual(32),
        conv_unit(32, 64, pool=True),  # (N, 64, 8, 8)
        Residual(64),
        conv_unit(64, 128, pool=True),  # (N, 128, 4, 4)
        Residual(128),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),  # (N, 128)
        nn.Linear(128, num_classes),
    )


def train(model: nn.Module, images: Tensor, labels: Tensor, args: argparse.Namespace) -> None:
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.6, nesterov=True)
    convolutions = [layer.weight for layer in model.modules() if isinstance(layer, nn.Conv2d)]
    steps_per_epoch = len(labels) // args.batch_size
    total_steps = args.epochs * steps_per_epoch

    model.train()  # BatchNorm uses each batch's own statistics
    for epoch in range(args.epochs):
        order = torch.randperm(len(labels), device=labels.device)
        for batch in range(steps_per_epoch):
            indices = order[batch * args.batch_size : (batch + 1) * args.batch_size]
            step = epoch * steps_per_epoch + batch
            optimizer.param_groups[0]["lr"] = args.lr * (1 - step / total_steps)  # a line to zero

            with mixed_precision(images.device):
                logits = model(random_flip(normalise(images[indices])))
                loss = F.cross_entropy(logits, labels[indices], label_smoothing=0.2)
            optimizer.zero_grad()
            loss.backward()
            for weight in convolutions:  # a trick, explained below; without it, this is plain SGD
                assert weight.grad is not None
                weight.grad.copy_(orthogonalise(weight.grad))
            optimizer.step()

            if step % 100 == 0:
                print(f"step {step}/{total_steps}  loss {loss.item():.3f}", flush=True)


@torch.no_grad()
def validate(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Top-1 accuracy in percent. Hits are counted, and divided once: batches may differ in size."""
    model.eval()  # BatchNorm uses the statistics that it gathered in training
    hits = 0
    for batch, answers in zip(images.split(100), labels.split(100)):
        predictions = model(normalise(batch)).argmax(1)
        hits += int((predictions == answers).sum())
    return 100 * hits / len(labels)


def orthogonalise(gradient: Tensor) -> Tensor:
    """Why one epoch is enough: give all directions of a gradient about the same length.

    Seen as a matrix, a convolution's gradient is dominated by a few directions, those with large
    singular values. Evened out, the rare directions are learnt as early as the common ones. An SVD
    would do that exactly, and this polynomial does it roughly for a few matrix products. The idea
    and the constants are those of the Muon optimizer (Keller Jordan and others, 2024).
    """
    matrix = gradient.flatten(1)  # (output channels, the rest)
    matrix = matrix / (matrix.norm() + 1e-7)
    for _ in range(3):  # each Newton-Schulz step moves the singular values towards 1
        gram = matrix @ matrix.T
        matrix = 3.4445 * matrix + (2.0315 * gram @ gram - 4.7750 * gram) @ matrix
    return matrix.view(gradient.shape)


def mixed_precision(device: torch.device) -> torch.autocast:
    """Compute in 16 bits where a CPU has instructions for that. Elsewhere it would be slower."""
    known = hasattr(torch.cpu, "get_capabilities")  # older PyTorch cannot tell
    native = known and torch.cpu.get_capabilities().get("avx512_bf16", False)
    return torch.autocast("cpu", torch.bfloat16, enabled=native and device.type == "cpu")


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
    flag = parser.add_argument
    flag("--data-dir", type=Path, default="~/.torch/datasets", help="the folder for CIFAR-10")
    flag("--epochs", type=int, default=1, help="passes over the training set")
    flag("--batch-size", type=int, default=64, help="images per step")
    flag("--lr", type=float, default=0.1, help="peak learning rate")
    args = parser.parse_args(argv)
    if not all(n > 0 for n in (args.epochs, args.lr)):
        parser.error("--epochs and --lr must be above 0")
    data_dir = args.data_dir.expanduser()
    if data_dir.name.startswith("cifar-10-batches-"):
        data_dir = data_dir.parent
    try:
        train_images, train_labels = load_cifar10(data_dir, train=True)
        test_images, test_labels = load_cifar10(data_dir, train=False)
    except (OSError, ValueError) as error:
        parser.error(f"cannot get CIFAR-10 from --data-dir {data_dir}: {error}")
    if not 2 <= args.batch_size <= len(train_labels):
        parser.error(f"--batch-size must be from 2 to {len(train_labels)}")

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = create_model(num_classes=10).to(device)
    train(model, train_images.to(device), train_labels.to(device), args)
    top1 = validate(model, test_images.to(device), test_labels.to(device))
    print(f"top-1 {top1:.2f}%")
    return {"top1": top1}


if __name__ == "__main__":
    main()
