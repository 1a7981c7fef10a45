"""Data parallelism in one file: several processes take the step that one would take alone.

python minimal_parallel.py
python minimal_parallel.py --data-dir DIR --epochs 3 --processes 3

Each process has a number from 0 up, its rank, and a whole copy of the model. It computes the
gradient of its own part of every batch, called its shard.

The idea: a batch's gradient is a sum over its images. So if the ranks add up their gradients, each
has the gradient of the whole batch, and all take the same step. That sum is called an all-reduce.
DistributedDataParallel does it for you, but here it is written out, on the CPU. To show that
nothing else is needed, the script trains its tiny model again in one process, and compares the
weights. Read minimal.py first.
"""

from __future__ import annotations

import argparse
import os
import socket
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn


def load_cifar10(data_dir: Path, train: bool) -> tuple[Tensor, Tensor]:
    """Images (N, 3, 32, 32) as uint8, and labels (N,). The whole data set fits in memory."""
    if (folder := data_dir / "cifar-10-batches-bin").is_dir():  # a label, then 3,072 pixel values
        names = [f"data_batch_{n}.bin" for n in range(1, 6)] if train else ["test_batch.bin"]
        files = [np.fromfile(folder / name, np.uint8).reshape(-1, 3073) for name in names]
        records = torch.tensor(np.concatenate(files))
        return records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].long()

    from torchvision.datasets import CIFAR10

    if not (data_dir / "cifar-10-batches-py").is_dir():
        print(f"CIFAR-10 is not in {data_dir}; downloading it there", flush=True)
    dataset = CIFAR10(data_dir, train, download=True)
    return torch.tensor(dataset.data).permute(0, 3, 1, 2), torch.tensor(dataset.targets)


def create_model() -> nn.Module:
    """Use GroupNorm, which normalises each image alone. BatchNorm would depend on the shard."""
    torch.manual_seed(0)  # every rank starts from the same weights
    layers: list[nn.Module] = []
    for inputs, outputs in [(3, 16), (16, 32), (32, 64)]:
        convolution = nn.Conv2d(inputs, outputs, kernel_size=3, stride=2, padding=1, bias=False)
        layers += [convolution, nn.GroupNorm(8, outputs), nn.SiLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 10))


def all_reduce(tensor: Tensor, rank: int, ranks: int) -> None:
    """Replace each rank's tensor by the sum of them all, by passing chunks around a ring.

    A rank sends less than twice the tensor's size, however many ranks there are.
    """
    chunks = tensor.view(-1).tensor_split(ranks)  # views: a change to a chunk changes the tensor

    def pass_on(index: int) -> Tensor:
        """Send this chunk to the next rank, and get the chunk before it from the previous rank."""
        # Send without blocking: if every rank waited for its send, none would start to receive.
        sending = dist.isend(chunks[index], (rank + 1) % ranks)
        received = torch.empty_like(chunks[index - 1])
        dist.recv(received, (rank - 1) % ranks)
        assert sending is not None
        sending.wait()
        return received

    # First lap: each chunk travels around the ring, and each rank adds its own values to it.
    for turn in range(ranks - 1):
        index = (rank - turn) % ranks
        chunks[index - 1].add_(pass_on(index))
    # Second lap: each rank now has the complete sum of one chunk, and passes it to the others.
    for turn in range(ranks - 1):
        index = (rank + 1 - turn) % ranks
        chunks[index - 1].copy_(pass_on(index))


def train(images: Tensor, labels: Tensor, args: argparse.Namespace, rank: int, ranks: int) -> dict:
    """Return the trained weights. With one rank, the shard is the whole batch."""
    model = create_model()
    optimizer = torch.optim.SGD(model.parameters(), args.lr, momentum=0.9)
    steps_per_epoch = len(labels) // args.batch_size
    total_steps = args.epochs * steps_per_epoch

    for epoch in range(args.epochs):
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(epoch))
        for batch in range(steps_per_epoch):
            indices = order[batch * args.batch_size : (batch + 1) * args.batch_size]
            shard = indices[rank::ranks]
            step = epoch * steps_per_epoch + batch
            optimizer.param_groups[0]["lr"] = args.lr * (1 - step / total_steps)  # linear decay

            logits = model(images[shard] / 127.5 - 1)
            # Divided by the whole batch's size, the shards' losses add up to the batch's mean.
            loss = F.cross_entropy(logits, labels[shard], reduction="sum") / args.batch_size
            optimizer.zero_grad()
            loss.backward()
            for parameter in model.parameters():
                if parameter.grad is not None:
                    all_reduce(parameter.grad, rank, ranks)
            optimizer.step()

        total = loss.detach().clone()
        all_reduce(total, rank, ranks)
        if rank == 0:
            print(f"processes {ranks}  epoch {epoch + 1}  loss {total.item():.4f}", flush=True)
    return model.state_dict()


def run_rank(rank: int, args: argparse.Namespace, folder: Path) -> None:
    """What each process does. The ranks find each other through a file in the folder."""
    os.environ.setdefault("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # loopback only
    torch.set_num_threads(max(1, torch.get_num_threads() // args.processes))
    store = dist.FileStore(str(folder / "store"), args.processes)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=args.processes)
    weights = train(*load_cifar10(args.data_dir, train=True), args, rank, args.processes)
    if rank == 0:
        torch.save(weights, folder / "weights.pt")
    dist.destroy_process_group()


@torch.no_grad()
def validate(model: nn.Module, images: Tensor, labels: Tensor) -> float:
    """Top-1 accuracy in percent."""
    model.eval()
    predictions = torch.cat([model(batch / 127.5 - 1).argmax(1) for batch in images.split(100)])
    return 100 * int((predictions == labels).sum()) / len(labels)


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = argparse.ArgumentParser(usage="%(prog)s [options]", allow_abbrev=False)
    flag = parser.add_argument
    flag(
        "--data-dir",
        type=Path,
        default="~/.torch/datasets",
        help="the folder that contains CIFAR-10; it is downloaded there if it is missing",
    )
    flag("--epochs", type=int, default=1, help="passes over the training set")
    flag("--batch-size", type=int, default=64, help="images per step, over all ranks")
    flag("--lr", type=float, default=0.02, help="peak learning rate")
    flag("--processes", type=int, default=2, help="number of processes that share each batch")
    args = parser.parse_args(argv)
    if not all(n > 0 for n in (args.epochs, args.lr, args.processes)):
        parser.error("--epochs, --lr and --processes must be above 0")
    args.data_dir = args.data_dir.expanduser()
    if args.data_dir.name.startswith("cifar-10-batches-"):
        args.data_dir = args.data_dir.parent
    try:
        train_images, train_labels = load_cifar10(args.data_dir, train=True)
        test_images, test_labels = load_cifar10(args.data_dir, train=False)
    except (OSError, ValueError) as error:
        parser.error(f"cannot get CIFAR-10 from --data-dir {args.data_dir}: {error}")
    if not args.processes <= args.batch_size <= len(train_labels):
        parser.error(f"--batch-size must be from {args.processes} to {len(train_labels)}")

    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(run_rank, (args, Path(folder)), nprocs=args.processes)
        together = torch.load(Path(folder) / "weights.pt")
    alone = train(train_images, train_labels, args, rank=0, ranks=1)
    # The difference is not quite 0, since sums round differently when added in another order.
    differences = torch.cat([(together[name] - alone[name]).flatten() for name in alone])
    difference = differences.abs().max().item()
    print(f"largest difference between the two runs' weights: {difference:.1e}")

    model = create_model()
    model.load_state_dict(together)
    top1 = validate(model, test_images, test_labels)
    print(f"top-1 {top1:.2f}%")
    return {"top1": top1, "difference": difference}


if __name__ == "__main__":
    main()
