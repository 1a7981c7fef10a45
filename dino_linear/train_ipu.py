"""The linear probe on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python export_backbone.py facebook/dinov2-small backbone.pth    # on current PyTorch
  python train_ipu.py --data DIR --weights backbone.pth --replica 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py ...

It follows DINO's own protocol, like train.py --augment: new random crops go through the frozen
backbone in every step. It saves after each epoch, and train.py and predict.py open its checkpoints.
PopTorch always computes GELU in its tanh form, which moves DINOv2's features by about 0.3%.
"""

from __future__ import annotations

import argparse
import copy
import io
import math
import os
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision import transforms as T

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch
from common.locking import run_folder
from common.meters import Log, code_digest, finished_result, progress, say

import checkpoint
import fingerprint
import flags
import job
from checkpoint import Checkpoint
from data import Data, Loader, plain_transform, to_input
from flags import Command, UsageError, count
from head import linear_head, load_head
from images import ImageFiles, RandomCrop, dataset_digest, file_digests, list_for_training
from model import Backbone, load_network

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

PADDING = -1  # the index of a blank image that pads a call to its fixed size


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=__doc__,
        usage="%(prog)s --data DIR --weights FILE [flags]",
        formatter_class=flags.HelpWithDefaults,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--data_path", "--data", type=flags.path, help="images, in a folder for each class")
    add("--skip-bad-images", action="store_true", help="leave out unreadable files")
    add("--score-copies", action="store_true", help="also score copies of training images")
    add("--num_labels", type=count, help="outputs of the head; by default one per class")
    add("--epochs", type=count, default=100, help="passes over the data")
    add("--lr", type=flags.amount, default=0.001, help="peak learning rate at a batch of 256")
    add("--batch_size", type=count, default=4, help="images that a replica takes at once")
    add("--ga", type=count, default=8, help="gradient accumulation: batches in a step")
    add("--di", type=count, default=1, help="device iterations: steps per call to the IPUs")
    add("--replica", type=count, default=1, help="data-parallel copies of the model")
    add(
        "--precision",
        choices=["fp16", "fp32"],
        default="fp16",
        help="number format of the backbone in training",
    )
    add("--num_workers", type=flags.whole, default=8, help="data loader processes")
    add("--compile-only", action="store_true", help="compile into --cache_dir and stop")
    add("--cache_dir", type=flags.path, default=flags.CACHE, help="folder for the executables")
    add("--output", type=flags.path, help=f"the run folder; by default {flags.RUNS}/<n>")
    add("--resume", action="store_true", help="continue the run in --output, or the newest")
    add("--log", default="linear.log", help="file in the run folder for a copy of what is printed")
    add("--save_freq", type=count, default=10, help="keep every Nth epoch's head")
    add("--print_freq", type=count, default=10, help="print progress every N calls to the IPUs")
    flags.add_input_flags(parser)
    # The rest of the recipe is fixed here. `device` is that of the host's tensors.
    parser.set_defaults(augment=True, scale=[0.08, 1.0], hflip=0.5, seed=0, val_fraction=0.2)
    parser.set_defaults(global_batch_size=None, balance_classes=None, device="cpu")
    parser.set_defaults(tensorboard=False, wandb=False, evaluate=None)
    return parser


def create_data(args: Namespace) -> Data:
    train, val = list_for_training(args.data_path, args.val_fraction, say)
    crop = RandomCrop(args.image_size, args.scale, args.whole_image)
    augment = [crop, T.Resize([args.image_size] * 2), T.RandomHorizontalFlip(args.hflip)]
    train_set = ImageFiles(train, T.Compose(augment))
    return Data(train_set, ImageFiles(val, plain_transform(args)), train.classes, args)


class Probe(nn.Module):
    """The frozen backbone, the head and the loss, which an IPU needs inside `forward`."""

    def __init__(self, backbone: nn.Module, head: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def forward(self, images: Tensor, labels: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
        """`weights` is each image's weight in the loss, and 0 for padding."""
        with torch.no_grad():
            features = self.backbone(images)
        logits = self.head(features.detach().float())
        losses = -F.log_softmax(logits, dim=1).gather(1, labels.long().unsqueeze(1)).squeeze(1)
        return logits, poptorch.identity_loss(losses * weights, reduction="mean")


class Instances:
    """The host processes that poprun starts. The IPUs average their gradients themselves."""

    def __init__(self) -> None:
        self.index, self.count, self.launched = 0, 1, popdist.isPopdistEnvSet()
        self.gather: Callable[[Any], list[Any]] = lambda value: [value]
        if self.launched:
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            # By default Horovod names the call after the value's type, and hangs if types differ.
            self.gather = lambda value: hvd.allgather_object(value, name="gather")

    def options(self, args: Namespace, accumulation: int) -> Any:
        if self.launched:
            options = popdist.poptorch.Options()  # comes with its replicas set
        else:
            options = poptorch.Options().replicationFactor(args.replica).autoRoundNumIPUs(True)
        options.deviceIterations(args.di).randomSeed(args.seed)
        options.Training.gradientAccumulation(accumulation)
        options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch
        options.enableExecutableCaching(str(args.cache_dir / "executables"))
        return options.useOfflineIpuTarget() if args.compile_only else options


class Trainer:
    """An IPU's program has fixed shapes, so a call is always --di whole steps, with padding."""

    def __init__(self, backbone: Backbone, head: nn.Module, data: Data, hosts: Instances) -> None:
        self.args = args = backbone.args
        self.head, self.data, self.hosts, self.loader = head, data, hosts, Loader(args)
        self.steps_per_epoch = data.steps_per_epoch(args) // args.di * args.di  # in whole calls
        if not self.steps_per_epoch:
            raise UsageError(f"an epoch is shorter than --di {args.di} steps; lower it")
        for block in backbone.network.blocks:
            block.attn.fused_attn = False  # an IPU has matmul and softmax, but no fused attention
        self.extractor = poptorch.inferenceModel(backbone, hosts.options(args, accumulation=1))
        self.dtype = torch.float16 if args.precision == "fp16" else torch.float32
        probe = Probe(copy.deepcopy(backbone).to(self.dtype), head).train()
        self.optimizer = poptorch.optim.SGD(head.parameters(), lr=args.lr, momentum=0.9)
        self.executor = poptorch.trainingModel(probe, hosts.options(args, args.ga), self.optimizer)

    def calls(
        self, dataset: ImageFiles, batches: Sequence[Tensor], size: int, epoch: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """For each call, this instance's images and indices from --di global batches of `size`."""
        args, rows = self.args, size // self.hosts.count
        shards = [batch[self.hosts.index * rows :][:rows].tolist() for batch in batches]
        shards += [[]] * (-len(shards) % args.di)
        loaded = self.loader.batches(dataset, shards, epoch)
        for _ in range(len(shards) // args.di):
            images = torch.zeros(args.di, rows, 3, args.image_size, args.image_size)
            indices = torch.full((args.di, rows), PADDING)
            for step, (pixels, found) in zip(range(args.di), loaded):
                if found:
                    images[step, : len(found)] = to_input(pixels, args)
                    indices[step, : len(found)] = torch.tensor(found)
            yield images.flatten(0, 1), indices.flatten()

    def compile(self) -> None:
        args = self.args
        rows = args.global_batch_size * args.di // self.hosts.count
        images = torch.zeros(rows, 3, args.image_size, args.image_size)
        self.extractor.compile(images[: rows // args.ga])
        self.executor.compile(images.to(self.dtype), torch.zeros(rows).long(), torch.ones(rows))
        say(f"compiled into {args.cache_dir}")

    def extract_validation(self) -> list[tuple[Tensor, Tensor]]:
        """This instance's validation features, computed once and in fp32, with their indices."""
        val_set, size = self.data.val_set, self.args.batch_size * self.args.replica
        parts = []
        for images, indices in self.calls(val_set, torch.arange(len(val_set)).split(size), size):
            real = indices != PADDING
            parts.append((self.extractor(images)[real], indices[real]))
        self.extractor.detachFromDevice()  # training needs the same IPUs
        return parts

    @torch.no_grad()
    def validate(self, parts: list[tuple[Tensor, Tensor]]) -> Scorecard:
        labels, rows = torch.tensor(self.data.val_set.targets), []
        for features, indices in parts:
            rows += score_batch(indices.tolist(), self.head(features), labels[indices])
        if not (rows := [row for own in self.hosts.gather(rows) for row in own]):
            raise UsageError("no validation image could be read, so there is no score")
        return Scorecard(self.data.classes, rows)

    def learning_rate(self, step: int) -> float:
        args = self.args
        decay = (1 + math.cos(math.pi * step / (args.epochs * self.steps_per_epoch))) / 2
        return args.lr * args.global_batch_size / flags.BASE_BATCH * decay

    def train_epoch(self, epoch: int, state: Checkpoint, log: Log) -> Scores:
        args, data, meter = self.args, self.data, ScoreMeter("cpu")
        done = state.step % self.steps_per_epoch
        order = data.global_batches(args, epoch)[done : self.steps_per_epoch]
        calls = self.calls(data.train_set, order, args.global_batch_size, epoch)
        weights, title = data.image_weights(args.balance_classes), f"epoch {epoch}/{args.epochs}"
        log.throughput.start()
        for images, indices in progress(calls, title, len(order) // args.di, every=args.print_freq):
            real, labels = indices != PADDING, data.labels[indices]
            self.optimizer.param_groups[0]["lr"] = self.learning_rate(state.step)
            self.executor.setOptimizer(self.optimizer)  # or the device keeps the old learning rate
            logits, _ = self.executor(images.to(self.dtype), labels, real * weights[indices])
            loss_sum = F.cross_entropy(logits[real], labels[real], reduction="sum")
            meter.add(logits[real], labels[real], loss_sum)
            log.throughput.step(args.global_batch_size * args.di)
            state.step += args.di
        log.throughput.stop()
        self.executor.copyWeightsToHost()
        scores = Scores.from_sums(*torch.stack(self.hosts.gather(meter.sums)).sum(0).tolist())
        if not math.isfinite(scores.loss):
            raise UsageError(f"the loss is not finite by step {state.step}; lower --lr")
        return scores

    def fit(self, state: Checkpoint, sample: dict[str, Tensor], log: Log) -> Scorecard:
        """Train the remaining epochs, validate and save after each, and return the last scores."""
        args, val = self.args, self.extract_validation()
        for epoch in range(state.step // self.steps_per_epoch + 1, args.epochs + 1):
            scores = self.train_epoch(epoch, state, log)
            state.fingerprint = fingerprint.take(self.head, sample)
            rate = self.learning_rate(state.step - args.di)
            log.add_epoch(epoch, args.epochs, state.step, rate, scores, self.validate(val))
            state.state_dict, state.log = dict(self.head.state_dict()), log.state()
            state.optimizer = self.optimizer.state_dict()
            if self.hosts.index == 0:
                log.remove_result()
                checkpoint.write(state, args, self.steps_per_epoch)
                log.write_metrics()
        return self.validate(val)


def settle_flags(command: Command, saved: Checkpoint | None, hosts: Instances) -> int:
    """Give the command its defaults. Return the number of replicas, which poprun may decide."""
    if saved and not (saved.ipu and saved.optimizer):
        raise UsageError(
            "cannot resume: the checkpoint has no optimizer state for an IPU; use train.py"
        )
    settings = {**saved.settings, **saved.ipu} if saved and saved.ipu else {}
    args = command.inherit(settings)
    if not Path(args.pretrained_weights).is_file():
        raise UsageError("--weights must name a file that export_backbone.py wrote")
    replicas = popdist.getNumTotalReplicas() if hosts.launched else args.replica
    if os.environ.get("POPTORCH_IPU_MODEL") == "1" and replicas > 1:
        raise UsageError("the SDK's simulator has no replication; use --replica 1")
    if saved:
        args = command.for_resume(settings, replicas)
    else:
        command.for_new_run(replicas)
        args = command.for_new_head({})
    if args.batch_size * args.ga * replicas != args.global_batch_size:
        raise UsageError(f"cannot resume: the run has a global batch of {args.global_batch_size}")
    return replicas


def run(command: Command, hosts: Instances, stack: ExitStack) -> dict[str, Any]:
    args, folder, saved = command.parse(), None, None
    if hosts.index == 0:
        claimed = run_folder(args.output, flags.RUNS, checkpoint.NAME, args.resume)
        folder = stack.enter_context(claimed)
        if args.resume:
            saved = checkpoint.read(folder / checkpoint.NAME)
        else:
            checkpoint.refuse_kept_heads(folder)
    output, saved = hosts.gather((folder, saved))[0]
    replicas = settle_flags(command, saved, hosts)
    data = create_data(command.parse(output=output))
    args = flags.changed(command.parse(**{} if saved else data.default_flags()), replica=replicas)

    backbone = Backbone(*load_network(None, args), args)
    sample = fingerprint.sample(backbone, data.val_set.transform)
    head: nn.Module = linear_head(backbone.width, args.num_labels, args.seed)
    state = saved or Checkpoint({}, data.classes, chosen_lr=args.lr)
    if saved:
        data.check_resume(saved, args)
        saved.check_weights(backbone.info.digest, args.pretrained_weights)
        head = load_head(head, backbone.width, saved.state_dict)
        fingerprint.check(saved.fingerprint, head, sample)
    data.record_in(state, file_digests(data.train_set.split.paths()))
    data.leave_out_seen(state, args, file_digests(data.val_set.split.paths()))
    state.settings = flags.to_save(args)
    state.ipu = {name: state.settings.pop(name) for name in ("di", "replica")}
    state.backbone, state.features = backbone.record(), backbone.feature_flags()

    trainer, code = Trainer(backbone, head, data, hosts), code_digest(HERE)
    if state.optimizer:
        trainer.optimizer.load_state_dict(state.optimizer)
    if args.compile_only:
        trainer.compile()
        return {}
    if state.step >= args.epochs * trainer.steps_per_epoch:
        result = finished_result(output, state.step, code, dataset_digest(data.val_set))
        if hosts.gather(result)[0]:
            return result or {}

    values = {**flags.plain(vars(args)), "device": "ipu"}
    log = stack.enter_context(Log(checkpoint.EXAMPLE, folder, values, code, "cpu", state.log))
    if folder:
        stack.enter_context(job.also_printing_to(folder / args.log))
    say(
        f"device ipu, precision {args.precision}, processes {hosts.count}\n{backbone.describe()}\n"
        f"head: epochs {args.epochs}, global batch {args.global_batch_size}, "
        f"learning rate {trainer.learning_rate(0):.4g}\n{data.describe(args)}"
    )
    scorecard = trainer.fit(state, sample, log)
    details = {**data.details(state), "model": f"linear head on {backbone.name()}"}
    details["skipped_pictures"] = len(set().union(*hosts.gather(trainer.loader.skipped)))
    return log.finish(scorecard, output / checkpoint.NAME, details, data.val_paths())


@flags.short_errors()
def main(argv: flags.Argv = None) -> dict[str, Any]:
    """Train. Instance 0 returns what result.json holds, with the run folder as `run_folder`."""
    command = Command(build_parser(), argv)
    args = command.parse()
    if not args.data_path:
        raise UsageError("name the folder of images with --data DIR")
    if poptorch is None:
        raise UsageError(
            "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
            "Enable the SDK and install requirements-ipu.txt, or use train.py on other devices."
        )
    is_simulated = os.environ.get("POPTORCH_IPU_MODEL") == "1"
    if not (is_simulated or args.compile_only or poptorch.ipuHardwareIsAvailable()):
        raise UsageError("no IPU was found; POPTORCH_IPU_MODEL=1 selects the SDK's simulator")
    hosts = Instances()
    with job.exiting_on_sigterm(), ExitStack() as stack:
        if hosts.index > 0:
            stack.enter_context(redirect_stdout(io.StringIO()))
        return run(command, hosts, stack)


if __name__ == "__main__":
    main()
