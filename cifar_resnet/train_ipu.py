"""The original example on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python train_ipu.py --num-replicas 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py

It trains train.py's --recipe original, a ResNet-18 on CIFAR-10, then validates and saves it. One
call of the compiled model does forward, backward and update on all replicas, and the IPUs average
their gradients themselves. An instance is a process on the host, which feeds its own replicas.
"""

from __future__ import annotations

import io
import math
import os
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import TensorDataset
from torchvision.models import resnet18

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch
from common.locking import run_folder
from common.meters import Log, code_digest, progress, say

import checkpoint
from checkpoint import EXAMPLE, IPU_OPTIMIZER, NAME, Checkpoint
from data import digest, normalise
from flags import RUNS, HelpWithDefaults, UsageError, amount, count, path, short_errors, whole
from readers import Split, load_dataset

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

EXECUTABLES = Path("~/.cache/vision-recipes/cifar_resnet")


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        description=__doc__,
        usage="%(prog)s [flags]",
        formatter_class=HelpWithDefaults,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add(
        "--data-dir",
        "--data",
        type=path,
        default="~/.torch/datasets",
        help="the folder that contains CIFAR-10; it is downloaded there if it is missing",
    )
    add("--output", type=path, help=f"the run folder; by default a new one in {RUNS}")
    add("--epochs", type=count, default=5, help="passes over the training set")
    add("--batch-size", type=count, default=64, help="images in a step per replica")
    add("--learning-rate", "--lr", type=amount, default=0.001, help="constant learning rate")
    add("--momentum", type=amount, default=0.9, help="momentum of SGD")
    add(
        "--num-replicas",
        type=count,
        default=4,
        help="number of copies of the model; ignored under poprun, which sets it",
    )
    add(
        "--device-iterations",
        type=count,
        default=1,
        help="training steps that the IPUs take in one call from the host",
    )
    add("--dataloader-workers", type=whole, default=5, help="processes that prepare the batches")
    add("--seed", type=whole, default=0, help="random seed for the weights and the image order")
    return parser


class Instances:
    """This process's place among those that poprun started. They communicate through Horovod."""

    def __init__(self, replicas: int) -> None:
        self.index, self.count, self.replicas = 0, 1, replicas  # the replicas of all instances
        if popdist.isPopdistEnvSet():
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
            self.replicas = popdist.getNumTotalReplicas()
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def gather(self, value: Any) -> list[Any]:
        return self.hvd.allgather_object(value) if self.count > 1 else [value]

    def share_weights(self, model: nn.Module) -> None:
        if self.count > 1:
            self.hvd.broadcast_parameters(model.state_dict(), root_rank=0)


class WithLoss(nn.Module):
    """An IPU backpropagates from a loss that is computed inside `forward`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.model(images)
        return logits, poptorch.identity_loss(F.cross_entropy(logits, labels), reduction="mean")


def ipu_options(args: Namespace) -> Any:
    if popdist.isPopdistEnvSet():
        options = popdist.poptorch.Options()  # poprun has already set the number of replicas
    else:
        options = poptorch.Options().replicationFactor(args.num_replicas).autoRoundNumIPUs(True)
    options.deviceIterations(args.device_iterations).randomSeed(args.seed)
    options.enableExecutableCaching(str(EXECUTABLES.expanduser()))  # compile once, not in each run
    return options.outputMode(poptorch.OutputMode.All)  # the default returns only one micro-batch


def train_epoch(
    executor: Any, split: Split, epoch: int, args: Namespace, instances: Instances, log: Log
) -> Scores:
    order = np.random.default_rng([args.seed, epoch]).permutation(len(split.labels))
    equal_shards = order[: len(order) // instances.count * instances.count]
    loader = poptorch.DataLoader(  # it drops the images that do not fill a last call
        ipu_options(args),
        TensorDataset(split.images, split.labels),
        batch_size=args.batch_size,
        sampler=equal_shards[instances.index :: instances.count].tolist(),
        auto_distributed_partitioning=False,
        num_workers=args.dataloader_workers,
        persistent_workers=False,
    )
    meter = ScoreMeter("cpu")
    log.throughput.start()
    for images, labels in progress(loader, f"epoch {epoch}/{args.epochs}", len(loader)):
        logits, losses = executor(normalise(images), labels)
        meter.add(logits, labels, losses.mean() * len(labels))
        log.throughput.step(len(labels) * instances.count)
    log.throughput.stop()
    scores = Scores.from_sums(*map(sum, zip(*instances.gather(meter.sums.tolist()))))
    if not math.isfinite(scores.loss):
        raise UsageError(f"the loss is not finite in epoch {epoch}; lower --lr")
    return scores


def validate(model: nn.Module, test: Split, args: Namespace, instances: Instances) -> Scorecard:
    """Score every image once. A short batch is padded to the compiled shape."""
    executor = poptorch.inferenceModel(model.eval(), ipu_options(args))
    size = args.batch_size * args.device_iterations * instances.replicas // instances.count
    rows = []
    # Every instance must make the same number of calls, even if its last batch is only padding.
    for shared in torch.arange(len(test.labels)).split(size * instances.count):
        indices = shared[instances.index :: instances.count]
        images = torch.zeros(size, 3, 32, 32)
        images[: len(indices)] = normalise(test.images[indices])
        logits = executor(images)[: len(indices)]
        rows += score_batch(indices.tolist(), logits, test.labels[indices])
    executor.destroy()
    return Scorecard(test.classes, [row for part in instances.gather(rows) for row in part])


def train(args: Namespace, instances: Instances, folder: Path) -> dict[str, Any]:
    splits: Any = load_dataset("cifar10", args.data_dir)
    train_set, test_set = (split.to("cpu") for split in splits)
    classes, images = train_set.classes, len(train_set.labels)
    batch = args.batch_size * instances.replicas
    steps = images // (batch * args.device_iterations) * args.device_iterations  # in an epoch
    if steps == 0 or args.batch_size < 2:
        raise UsageError(
            "--batch-size must be 2 or more, and --batch-size x replicas x --device-iterations "
            f"must not exceed the {images:,} training images"
        )
    settings = {"recipe": "original", "widths": [], "global_batch_size": batch}
    for name in "epochs", "learning_rate", "momentum", "seed":
        settings[name] = getattr(args, name)
    flags = {**vars(args), **settings, "num_replicas": instances.replicas, "device": "ipu"}
    log = Log(EXAMPLE, folder if instances.index == 0 else None, flags, code_digest(HERE), "cpu")
    say(f"device ipu, replicas {instances.replicas}, epochs {args.epochs}, global batch {batch}")

    torch.manual_seed(args.seed)
    on_ipu = resnet18(num_classes=len(classes))
    instances.share_weights(on_ipu)
    optimizer = poptorch.optim.SGD(
        on_ipu.parameters(), lr=args.learning_rate, momentum=args.momentum, use_combined_accum=True
    )
    executor = poptorch.trainingModel(WithLoss(on_ipu), ipu_options(args), optimizer)
    for epoch in range(1, args.epochs + 1):
        scores = train_epoch(executor, train_set, epoch, args, instances, log)
        if epoch < args.epochs:  # the last epoch is logged below, with its validation scores
            log.add_epoch(epoch, args.epochs, epoch * steps, args.learning_rate, scores, None)
    executor.destroy()  # this copies the weights back to the host, and frees the IPUs

    # PopTorch changes the buffers' class, which a weights-only load refuses. So save a plain copy.
    model = resnet18(num_classes=len(classes))
    model.load_state_dict(on_ipu.state_dict())
    instances.share_weights(model)  # until now, each instance had its own BatchNorm statistics
    state = Checkpoint(settings, classes, [], images, digest(train_set), args.epochs * steps)
    state.state_dict, state.fingerprint = model.state_dict(), checkpoint.take_fingerprint(model)
    scorecard = validate(model, test_set, args, instances)
    log.add_epoch(args.epochs, args.epochs, state.step, args.learning_rate, scores, scorecard)
    state.optimizer, state.log = {"class": IPU_OPTIMIZER}, log.state()
    checkpoint.write(state, folder / NAME.format(instances.index))
    digests = {"data_digest": state.train_digest, "val_digest": digest(test_set)}
    details = {"model": "ResNet, recipe original", "step": state.step, **digests}
    return log.finish(scorecard, folder / NAME.format(0), details)


@short_errors()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = build_parser().parse_args(argv)
    if poptorch is None:
        raise UsageError(
            "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
            "Enable the SDK and install requirements-ipu.txt, or use train.py on a CPU or a GPU."
        )
    instances = Instances(args.num_replicas)
    is_simulated = os.environ.get("POPTORCH_IPU_MODEL") == "1"
    if not (instances.replicas == 1 if is_simulated else poptorch.ipuHardwareIsAvailable()):
        raise UsageError(
            "found no usable IPU; to use the SDK's simulator, set POPTORCH_IPU_MODEL=1 and "
            "pass --num-replicas 1"
        )
    with ExitStack() as stack:
        folder = Path()
        if instances.index == 0:
            folder = stack.enter_context(run_folder(args.output, RUNS, NAME.format("*"), False))
        else:
            stack.enter_context(redirect_stdout(io.StringIO()))  # only the first one prints
        folder = instances.gather(folder)[0]
        folder.mkdir(parents=True, exist_ok=True)  # on the other hosts too
        return train(args, instances, folder)


if __name__ == "__main__":
    main()
