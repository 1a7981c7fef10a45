"""The linear probe on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python export_backbone.py facebook/dinov2-small backbone.pth    # on current PyTorch
  python train_ipu.py --data DIR --weights backbone.pth --replica 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py ...

This is the original's protocol, train.py's --augment: fresh crops pass the frozen backbone in
every step. It keeps no cache of features, and has its own data, optimizer, loss and loop.
Here --lr is 0.001, --batch_size 4, --ga 8 and --precision fp16, unless they are given.
"""

from __future__ import annotations

import io
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.accuracy import Predictions, Scorecard, ScoreMeter
from common.meters import Log, code_digest, progress, say

import checkpoint
import plumbing
import ranks
import start
from checkpoint import Checkpoint
from data import Data, global_batches, image_weights, open_loader
from flags import BASE_BATCH, Config
from image_files import read_folder
from image_folder import Batch, CropAndFlip, ImageDataset, to_input
from model import Backbone
from plumbing import COUNT, DamagedFileError, UsageError, flag

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

CPU = torch.device("cpu")
NEW_RUN = {"lr": 0.001, "batch_size": 4, "ga": 8}
PADDING = -1  # the index of a blank image that only fills a call


@dataclass(frozen=True)
class Flags(Config):
    di: int = flag(1, "device iterations: optimizer steps per call", title="IPU", type=COUNT)
    replica: int = flag(1, "data-parallel copies of the model", type=COUNT)
    compile_only: bool = flag(False, "compile into --cache_dir and stop; needs no IPU")


def create_datasets(args: Config) -> tuple[ImageDataset | None, ImageDataset, Sequence[str]]:
    train, val, classes = read_folder(args.data_path, args)
    augment = CropAndFlip(args.image_size, args.scale, args.hflip, whole_image=args.whole_image)
    train_set = ImageDataset(train, augment) if train else None
    return train_set, ImageDataset(val, args.preprocessing.crop), classes


class Probe(nn.Module):
    """The frozen backbone, the head and the loss, which an IPU needs inside `forward`."""

    def __init__(self, backbone: Backbone, head: nn.Linear, half: bool) -> None:
        super().__init__()
        for block in backbone.network.blocks:
            block.attn.fused_attn = False  # an IPU has matmul and softmax, but no fused attention
        self.backbone = backbone.half() if half else backbone
        self.head = head  # it stays float32

    def forward(
        self, images: Tensor, labels: Tensor | None = None, weights: Tensor | None = None
    ) -> Any:
        """`weights` is each image's weight in the loss, and 0 for padding."""
        with torch.no_grad():
            features = self.backbone(images)
        logits = self.head(features.detach().float())
        if labels is None or weights is None:
            return logits
        losses = -F.log_softmax(logits, dim=1).gather(1, labels.long().unsqueeze(1)).squeeze(1)
        return logits, poptorch.identity_loss(losses * weights, reduction="mean")


class Instances:
    """The host processes that poprun starts, and their IPUs.

    The IPUs average their gradients themselves. Horovod only carries what is on the hosts.
    """

    def __init__(self, compile_only: bool) -> None:
        if poptorch is None:
            raise UsageError(
                "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
                "Enable the SDK and install requirements-ipu.txt, or use train.py on other devices."
            )
        self.simulated = os.environ.get("POPTORCH_IPU_MODEL") == "1"
        if not (self.simulated or compile_only or poptorch.ipuHardwareIsAvailable()):
            raise UsageError(
                "no IPU is here; POPTORCH_IPU_MODEL=1 selects the SDK's simulator, for --replica 1"
            )
        self.compile_only, self.launched = compile_only, popdist.isPopdistEnvSet()
        self.index, self.count, self.hvd = 0, 1, None
        self.di, self.replica = 1, 1
        if self.launched:
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def take_shape(self, typed: dict[str, Any], resumed: Checkpoint | None) -> None:
        """Settle --di and --replica: poprun's, over the typed ones, over the checkpoint's."""
        if resumed and not resumed.ipu:
            raise UsageError("cannot resume: momentum does not move to an IPU; use train.py")
        saved = resumed.ipu if resumed and resumed.ipu else {}
        self.di, self.replica = ({**saved, **typed}.get(name, 1) for name in ("di", "replica"))
        if saved.get("di", self.di) != self.di:
            raise UsageError(f"cannot resume: the run was started with --di {saved['di']}")
        if self.launched:
            self.replica = popdist.getNumTotalReplicas()
        if self.simulated and self.replica > 1:
            raise UsageError("the SDK's simulator has no replication; use --replica 1")

    def options(self, args: Config, training: bool) -> Any:
        if self.launched:
            options = popdist.poptorch.Options()  # comes with its replicas set
        else:
            options = poptorch.Options().replicationFactor(self.replica).autoRoundNumIPUs(True)
        options.deviceIterations(self.di).randomSeed(args.seed)
        options.Training.gradientAccumulation(args.ga if training else 1)
        options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch
        options.enableExecutableCaching(str(args.cache_dir.expanduser() / "executables"))
        if self.compile_only:
            options.useOfflineIpuTarget()
        return options

    def gather(self, value: Any) -> list[Any]:
        # Horovod's own name is the value's type, and ranks whose names differ wait for ever.
        return self.hvd.allgather_object(value, name="gather") if self.hvd else [value]


class Trainer(ExitStack):
    """An IPU's program has fixed shapes, so a call is always --di whole steps, with padding."""

    def __init__(
        self, args: Config, probe: Probe, data: Data, state: Checkpoint, instances: Instances
    ) -> None:
        super().__init__()
        self.args, self.probe, self.data = args, probe, data
        self.state, self.instances = state, instances
        self.dtype = torch.float16 if args.precision == "fp16" else torch.float32
        self.val_batch = (args.batch_size or 1) * instances.replica
        self.val = self.enter_context(open_loader(data.val_set, args, CPU))
        self.scorer = poptorch.inferenceModel(probe.eval(), instances.options(args, training=False))
        self.train = self.val
        if not args.evaluate:
            self.train = self.enter_context(open_loader(data.train_set, args, CPU))
            self.optimizer = poptorch.optim.SGD(probe.head.parameters(), lr=args.lr, momentum=0.9)
            if state.optimizer:
                self.optimizer.load_state_dict(state.optimizer)
            options = instances.options(args, training=True)
            self.executor = poptorch.trainingModel(probe.train(), options, self.optimizer)

    def calls(
        self, loader: Any, batches: Sequence[Tensor], size: int, draw: int
    ) -> Iterator[Batch]:
        """This instance's part of global batches of up to `size` images, --di of them at a time."""
        di, rows = self.instances.di, size // self.instances.count
        first = self.instances.index * rows
        shards = [batch[first : first + rows].tolist() for batch in batches]
        shards += [[]] * (-len(shards) % di)
        loaded = loader.batches([[(draw, index) for index in shard] for shard in shards])
        for _ in range(len(shards) // di):
            steps = [self.padded(next(loaded), rows) for _ in range(di)]
            yield Batch(*map(torch.cat, zip(*steps)))

    def padded(self, batch: Batch, rows: int) -> Batch:
        count, size = len(batch.labels), self.args.image_size
        images = torch.zeros(rows, 3, size, size, dtype=self.dtype)
        if count:
            images[:count] = to_input(batch.images, CPU, self.args.preprocessing)
        fill = (0, rows - count)
        return Batch(images, F.pad(batch.labels, fill), F.pad(batch.indices, fill, value=PADDING))

    def compile(self) -> None:
        args, instances = self.args, self.instances
        shape = (3, args.image_size, args.image_size)
        rows = self.val_batch * instances.di // instances.count
        self.scorer.compile(torch.zeros(rows, *shape, dtype=self.dtype))
        if not args.evaluate:
            rows *= args.ga or 1
            images = torch.zeros(rows, *shape, dtype=self.dtype)
            self.executor.compile(images, torch.zeros(rows, dtype=torch.int64), torch.ones(rows))
        say(f"compiled into {args.cache_dir}")

    def validate(self) -> Scorecard:
        predictions = Predictions(self.data.classes, CPU)
        batches = torch.arange(len(self.data.val_set)).split(self.val_batch)
        for images, labels, indices in self.calls(self.val, batches, self.val_batch, draw=0):
            real = indices != PADDING
            predictions.add(indices[real], self.scorer(images)[real], labels[real])
        self.scorer.detachFromDevice()  # training needs the same IPUs
        scorecard = predictions.scorecard(self.instances.gather)
        plumbing.check_scores(scorecard.scores)
        return scorecard

    def learning_rate(self, step: int) -> float:
        args = self.args
        decay = (1 + math.cos(math.pi * step / (args.epochs * self.data.steps_per_epoch))) / 2
        return (args.lr or 0) * args.global_batch_size / BASE_BATCH * decay

    def train_epoch(self, epoch: int, steps: range, log: Log, sigterm: ranks.Sigterm) -> None:
        args, state, di = self.args, self.state, self.instances.di
        done = steps.start - (epoch - 1) * self.data.steps_per_epoch
        order = global_batches(args, len(self.data.train_set), epoch)[done : done + len(steps)]
        calls = self.calls(self.train, order, args.global_batch_size, draw=epoch)
        weights = image_weights(self.data.train_labels, args.balance_classes)
        meter = ScoreMeter(CPU, state.train_sums if done and self.instances.index == 0 else None)

        log.throughput.start()
        title, firsts = f"epoch {epoch}/{args.epochs}", steps[::di]
        for step in progress(firsts, title, len(firsts), every=args.print_freq):
            images, labels, indices = next(calls)
            real = indices != PADDING
            self.optimizer.param_groups[0]["lr"] = self.learning_rate(step)
            self.executor.setOptimizer(self.optimizer)  # or the device keeps the old learning rate
            logits, _ = self.executor(images, labels, real * weights[indices])
            meter.add(logits[real], labels[real])
            plumbing.check_finite(meter.scores().loss, step + di)
            log.throughput.step(args.global_batch_size * di)
            state.step = step + di
            if any(self.instances.gather(sigterm.received)):
                break
        log.throughput.stop()
        state.train_sums = torch.stack(self.instances.gather(meter.sums)).sum(0).tolist()
        if steps:
            state.optimizer = self.optimizer.state_dict()
            self.executor.detachFromDevice()  # brings the weights back too
        plumbing.check_finite(meter.scores().loss, state.step, self.probe.head)

    def fit(self, log: Log) -> Scorecard:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        args, state, per_epoch = self.args, self.state, self.data.steps_per_epoch
        last_step = min(args.epochs * per_epoch, args.max_steps or sys.maxsize)
        first_epoch = max(log.logged_step // per_epoch + 1, math.ceil(state.step / per_epoch))
        scorecard = None
        with ranks.Sigterm() as sigterm:
            for epoch in range(first_epoch, math.ceil(max(last_step, state.step) / per_epoch) + 1):
                steps = range(state.step, min(epoch * per_epoch, last_step))
                self.train_epoch(epoch, steps, log, sigterm)
                self.save(log)  # before validation, which may meet a bad image
                if any(self.instances.gather(sigterm.received)):
                    ranks.exit_after_saving(state.step)
                scorecard = self.validate()
                rate = self.learning_rate(state.step - self.instances.di)
                train = ScoreMeter(CPU, state.train_sums).scores()
                log.add_epoch(epoch, args.epochs, state.step, rate, train, scorecard)
                self.save(log)
        return scorecard or self.validate()

    def skipped(self) -> list[str]:
        earlier = [] if self.args.evaluate else self.state.skipped
        return sorted(
            set(earlier).union(*self.instances.gather(self.train.skipped | self.val.skipped))
        )

    def save(self, log: Log) -> None:
        self.state.skipped = self.skipped()
        if self.instances.index == 0:
            self.state.state_dict = dict(self.probe.head.state_dict())
            self.state.log = log.state()
            checkpoint.write(self.state, self.args, self.data.steps_per_epoch)
            log.write_metrics()


def configure(typed: dict[str, Any], saved: Checkpoint | None, instances: Instances) -> Config:
    instances.take_shape(typed, saved if typed.get("resume") else None)
    typed = {"num_workers": 8, **plumbing.known_values(Config, typed), "augment": True}
    if not saved and "pretrained_weights" not in typed:
        raise UsageError("--weights must name a file that export_backbone.py wrote")
    if not typed.get("resume"):
        typed = {**NEW_RUN, **typed}
    args = start.configure(typed, saved, None, instances.replica)
    size = (args.batch_size or 1) * (args.ga or 1) * instances.replica
    if size != args.global_batch_size and not args.evaluate:
        raise UsageError(
            f"the run has a global batch of {args.global_batch_size}, "
            f"but --batch_size x --ga x --replica is {size}"
        )
    if args.timm_model:
        raise UsageError("this backbone is built by timm, and only train.py runs those")
    if args.max_steps:  # a call cannot stop halfway
        args = replace(args, max_steps=math.ceil(args.max_steps / instances.di) * instances.di)
    return replace(args, precision="fp32" if args.precision == "fp32" else "fp16")


def run(typed: dict[str, Any], instances: Instances, stack: ExitStack) -> dict[str, Any]:
    is_first, code = instances.index == 0, code_digest(HERE)
    claimed = stack.enter_context(start.claimed_folder(typed)) if is_first else None
    folder, saved = instances.gather(claimed)[0]
    args = configure({**typed, "output": folder}, saved, instances)
    data = Data(create_datasets, args)
    try:
        args, backbone = start.load_backbone(start.fit_to_data(args, data), None, saved)
    except DamagedFileError as error:
        raise UsageError(f"{error}, or it needs export_backbone.py first") from error

    state = saved
    if not args.evaluate:
        data.steps_per_epoch -= data.steps_per_epoch % instances.di  # the rest fills no call
        if not data.steps_per_epoch:
            raise UsageError(f"an epoch is shorter than --di {instances.di} steps; lower it")
        if saved and not instances.compile_only:
            result = start.result_if_finished(args, saved, data, code)
            if instances.gather(result)[0]:
                return result or {}
        state = start.state_to_train(args, saved, data, backbone.about)
        state.ipu = {"di": instances.di, "replica": instances.replica}

    args = replace(args, device="ipu")
    head = start.first_head(args, backbone.width, state.state_dict)
    probe = Probe(backbone, head, half=args.precision == "fp16")
    log = stack.enter_context(start.open_log(args, state, code, CPU, is_first))
    log.flags = {**log.flags, "di": instances.di, "replica": instances.replica}
    start.announce(args, instances.count, data, backbone, state)
    trainer = stack.enter_context(Trainer(args, probe, data, state, instances))
    if instances.compile_only:
        trainer.compile()
        return {}
    scorecard = trainer.validate() if args.evaluate else trainer.fit(log)
    details = {
        **start.run_details(backbone, data, state),
        "skipped_pictures": len(trainer.skipped()),
    }
    path = args.evaluate or folder / checkpoint.NAME
    return log.finish(scorecard, path, details, data.val_set.images.path)


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Instance 0 returns what result.json holds, with `run_folder`."""
    typed = start.checked(plumbing.typed_flags(Flags, __doc__, argv, usage="--data DIR [flags]"))
    instances = Instances(typed.get("compile_only", False))
    with ExitStack() as stack:
        if instances.index > 0:
            stack.enter_context(redirect_stdout(io.StringIO()))
        return run(typed, instances, stack)


if __name__ == "__main__":
    main()
