"""Train a small ResNet on CIFAR-10, in one process or data-parallel in several.

  python train.py --recipe quick
  python train.py --recipe best --cuda-graphs
  python train.py --num-replicas 2
  torchrun --standalone --nproc-per-node 2 train.py
  python train.py --evaluate runs/cifar_resnet/1/checkpoint-instance-0.pt

`args` holds the flags, and also the fields of the recipe that --recipe names: see flags.py.
Validation scores the data set's test split.

A run saves after each epoch and at --max-steps, and --resume continues it from there. The order of
the images, their augmentation and the learning rate are computed from the step, so there is no
random state to restore. On a CPU, with the same number of replicas and the same --epochs, a resumed
run ends with exactly the same weights as an uninterrupted one.
"""

from __future__ import annotations

import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch  # copy common/ too
from common.locking import run_folder
from common.meters import Log, code_digest, finished_result, gather, progress, rank, say, world_size

import checkpoint
import flags
import replicas
from checkpoint import EXAMPLE, NAME, Checkpoint
from cuda_graph import GraphedStep, uses_graphs
from data import Batch, Data, EpochPlan, flip, normalise, seed_everything, shift, shrink
from flags import UsageError
from model import WhiteningStem, build_model, evaluating, with_fast_layout
from optimizer import MuonSGD, parameter_groups
from readers import Split, load_dataset
from tta import logits_with_tta

# The seams: the functions that you edit to make this example yours. Training, --resume,
# --evaluate and train_horovod.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Namespace) -> tuple[Split | None, Split]:
    """The training and validation splits. --evaluate needs only the validation split."""
    return load_dataset(args.dataset, args.data_dir, training=not args.evaluate)


def augment(batch: Batch, args: Namespace) -> Tensor:
    """The training transform, for a whole batch on the device. Validation only normalises."""
    images = flip(batch.images, batch.flipped) if args.flip else batch.images
    images = normalise(images)
    if args.shift:
        images = shift(images, batch.corners, args.shift)
    return images


def create_model(args: Namespace, num_classes: int) -> nn.Module:
    """Any module from images (N, 3, 32, 32), scaled from -1 to 1, to logits (N, num_classes).

    Most recipes train on 24 px images in their first steps, if the model accepts that size too.
    """
    model = build_model(args.widths, num_classes)
    return with_fast_layout(model, args.device)


def create_optimizer(model: nn.Module, args: Namespace) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    return MuonSGD(parameter_groups(model, args))


def learning_rate(args: Namespace, step: int, total_steps: int) -> float:
    """The learning rate at a step, counted from 0: a warm-up, a plateau, then a linear decay."""
    if args.recipe == "original":  # a constant
        return args.learning_rate
    warm_up = 0.2 * total_steps if args.optimizer == "sgd" else 0  # Muon needs none
    decay_start = max(warm_up, args.plateau * total_steps)
    rising = (step + 1) / (warm_up + 1)
    falling = (total_steps - step) / (total_steps - decay_start)
    return args.learning_rate * min(rising, 1, falling)


def compute_loss(logits: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """Return the mean loss over these images."""
    return F.cross_entropy(logits, labels, label_smoothing=args.smoothing)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's prediction."""
    return {}


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    Each process of the job, called a rank, has a Trainer with its own copy of the model, called a
    replica. A step trains on one global batch. Each rank takes a part of it, called a shard.
    """

    def __init__(
        self, args: Namespace, model: nn.Module, data: Data, state: Checkpoint, log: Log
    ) -> None:
        self.args, self.model, self.data, self.log = args, model, data, log
        self.state = state  # `state.step` counts the steps taken so far
        self.meter = ScoreMeter(args.device)
        self.precision = replicas.choose_precision(args.precision, args.device)

        self.optimizer: Any = create_optimizer(model, args)
        # Each group's learning rate is a fixed multiple of the schedule's.
        peaks = [group["lr"] for group in self.optimizer.param_groups]
        self.lr_factors = [peak / args.learning_rate if args.learning_rate else 1 for peak in peaks]
        self.scaler = self.create_scaler()
        self.ddp_model = self.replicate()
        if state.optimizer:
            checkpoint.restore_optimizer(state.optimizer, self.optimizer)
        if state.scaler:
            self.scaler.load_state_dict(state.scaler)

        if args.compile:
            self.ddp_model = torch.compile(self.ddp_model, dynamic=False)
        self.graphs = uses_graphs(args.cuda_graphs, args.device)
        if self.graphs and self.precision == "fp16":
            say("note: --cuda-graphs has no effect in fp16, as loss scaling cannot be recorded")
            self.graphs = False
        self.steps_at_24px = args.small_share * data.total_steps  # at the start of the run
        if self.steps_at_24px and not takes_small_images(model, data):
            say("note: the model cannot take 24 px images, so all steps use 32 px")
            self.steps_at_24px = 0

    def create_scaler(self) -> Any:
        """In fp16, small gradients would round to zero unless the loss is scaled up first."""
        return torch.GradScaler(self.args.device, enabled=self.precision == "fp16")

    def replicate(self) -> Any:
        """Wrap the model in DistributedDataParallel (DDP), which averages the ranks' gradients."""
        if world_size() == 1:
            return self.model
        ddp_model = DistributedDataParallel(self.model)
        # DDP's first backward pass adds up the gradients in a different order from later ones.
        # Use a dummy pass for it, or a resumed run would round its first step differently.
        with evaluating(self.model):
            ddp_model(normalise(self.data.train.images[:1])).sum().backward()
        return ddp_model

    def step(self, images: Tensor, labels: Tensor) -> None:
        """Update the weights once, from this rank's shard and those of the others.

        Under --cuda-graphs, this code runs only in an epoch's first steps: see cuda_graph.py.
        """
        args = self.args
        self.optimizer.zero_grad()
        half = torch.bfloat16 if self.precision == "bf16" else torch.float16
        with nullcontext() if self.precision == "fp32" else torch.autocast(args.device, half):
            logits = self.ddp_model(images)
        loss_sum = compute_loss(logits.float(), labels, args) * len(labels)
        # DDP divides by the number of ranks. Undoing that gives each image the weight
        # 1 / global_batch_size, even if the shards differ in size.
        self.scaler.scale(loss_sum * world_size() / args.global_batch_size).backward()
        self.update_weights()
        self.meter.add(logits, labels, loss_sum)

    def update_weights(self) -> None:
        self.scaler.unscale_(self.optimizer)  # from here on, the gradients have their true size
        if self.args.clip_grad:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip_grad)
        self.scaler.step(self.optimizer)
        self.scaler.update()

    def set_learning_rates(self, rate: float) -> None:
        for group, factor in zip(self.optimizer.param_groups, self.lr_factors):
            if torch.is_tensor(group["lr"]):  # a CUDA graph reads it from there
                group["lr"].fill_(rate * factor)
            else:
                group["lr"] = rate * factor

    def train_epoch(self, epoch: int, steps: range) -> None:
        """Take these steps of an epoch."""
        args, speed = self.args, self.log.throughput
        plan = EpochPlan(self.data, args, epoch)
        take_step = GraphedStep(self.step, self.optimizer) if self.graphs else self.step

        speed.start()
        for step in self.with_progress(epoch, steps):
            seed_everything(args.seed, step, rank())  # for dropout and the like
            self.set_learning_rates(learning_rate(args, step, self.data.total_steps))
            batch = plan.batch(plan.shard(step, rank(), world_size()))
            images = augment(batch, args)
            take_step(shrink(images) if step < self.steps_at_24px else images, batch.labels)
            self.state.step += 1
            speed.step(args.global_batch_size)
            if self.state.step % 50 == 0:  # not every step, since the check waits for the GPU
                self.stop_if_diverged()
        speed.stop()

    def with_progress(self, epoch: int, steps: range) -> Iterator[int]:
        def status() -> str:
            return self.meter.scores().describe(len(self.data.classes))

        title, length = f"epoch {epoch}/{self.args.epochs}", self.data.steps_per_epoch
        return progress(steps, title, length, done=steps.start % length, status=status)

    def fit(self) -> Scorecard:
        """Take the run's remaining steps, validate after each epoch, and return the last scores."""
        data, state, length = self.data, self.state, self.data.steps_per_epoch
        scorecard = None  # stays None if no step is left
        # If a checkpoint was saved before its epoch's validation, that epoch is not in the log yet.
        epochs_done = max(state.step - 1, self.log.logged_step) // length
        for epoch in range(epochs_done + 1, math.ceil(data.last_step / length) + 1):
            # A mid-epoch checkpoint has the metric sums of all ranks, so only rank 0 restores them.
            restores_sums = state.step > (epoch - 1) * length and rank() == 0
            self.meter = ScoreMeter(self.args.device, state.train_sums if restores_sums else None)
            self.train_epoch(epoch, range(state.step, min(epoch * length, data.last_step)))
            scorecard = self.end_epoch(epoch)
        return scorecard or validate(self.model, data)

    def end_epoch(self, epoch: int) -> Scorecard | None:
        """Validate, log and save, at the end of an epoch or at --max-steps."""
        args, data, step = self.args, self.data, self.state.step
        self.stop_if_diverged()
        replicas.sync_buffers(self.model)  # all ranks take rank 0's BatchNorm statistics
        skips_validation = args.lazy_validation and step < data.last_step
        scorecard = None if skips_validation else validate(self.model, data)
        rate = learning_rate(args, step - 1, data.total_steps)
        if 1 not in self.lr_factors:  # no group follows --lr, so log the first one's rate
            rate *= self.lr_factors[0]
        scores = Scores.from_sums(*self.train_sums())
        self.log.add_epoch(epoch, args.epochs, step, rate, scores, scorecard)
        self.save()
        return scorecard

    def train_sums(self) -> list[float]:
        """The epoch's sums of loss, correct predictions and images so far, over all ranks."""
        return [sum(column) for column in zip(*gather(self.meter.sums.tolist()))]

    def stop_if_diverged(self) -> None:
        if not all(map(math.isfinite, self.train_sums())):
            raise UsageError(f"the loss is not finite by step {self.state.step}; lower --lr")

    def save(self) -> None:
        """Each rank writes a checkpoint, as in the original example. A resume reads rank 0's.

        To save more, add a field to Checkpoint, set it here, and restore it in __init__.
        """
        state = self.state
        state.state_dict = self.model.state_dict()
        state.fingerprint = checkpoint.take_fingerprint(self.model)
        state.optimizer = {"class": type(self.optimizer).__name__, **self.optimizer.state_dict()}
        state.scaler = self.scaler.state_dict()
        state.train_sums = self.train_sums()
        state.log = self.log.state()
        self.log.remove_result()
        checkpoint.write(state, self.args.output / NAME.format(rank()))
        self.log.write_metrics()


@torch.no_grad()
def validate(model: nn.Module, data: Data, tta: bool = False, if_unsure: bool = False) -> Scorecard:
    """Score every validation image once. Each rank scores a part, and the results are merged.

    Validation runs in fp32, so that a score does not depend on --precision, and because early in a
    run BatchNorm's running statistics can overflow fp16.
    """
    rows = []
    with evaluating(model):
        for indices in data.validation_chunks(rank(), world_size()):
            images = normalise(data.test.images[indices])
            logits = logits_with_tta(model, images, if_unsure) if tta else model(images)
            rows += score_batch(indices.tolist(), logits, data.test.labels[indices])
    scorecard = Scorecard(data.classes, [row for part in gather(rows) for row in part])
    if not math.isfinite(scorecard.scores.loss):
        raise UsageError("the validation loss is not finite: the weights diverged; lower --lr")
    return scorecard


# A command does one of three things: it starts a run, resumes one, or evaluates a checkpoint.
# `trainer_class` is Trainer, except under train_horovod.py.


def start(args: Namespace, trainer_class: type[Trainer]) -> dict[str, Any]:
    if (args.output / NAME.format(rank())).exists():  # `run_folder` checked only rank 0's disk
        raise UsageError(f"{args.output} already contains a checkpoint; choose another --output")
    data = open_data(args)
    model = open_model(args, len(data.classes))
    for layer in model.modules():
        if isinstance(layer, WhiteningStem):  # its weights are computed from the data, not learnt
            stride = len(data.train.images) // 2000 + 1  # 2,000 images are enough
            layer.fit(normalise(data.train.images[::stride].cpu()))
    count = len(data.train.labels)
    state = Checkpoint(flags.to_save(args), data.classes, args.widths, count, data.digest)
    return train(args, model, data, state, trainer_class)


def resume(args: Namespace, state: Checkpoint, trainer_class: type[Trainer]) -> dict[str, Any]:
    """Continue from the checkpoint, unless the run is finished."""
    flags.refuse_contradictions(args, state.settings)
    data = open_data(args)
    is_same_size = (state.train_count, state.classes) == (len(data.train.labels), data.classes)
    if not is_same_size or state.train_digest not in (data.digest, None):
        raise UsageError(
            "cannot resume: the training data in --data-dir has changed since the run began.\n"
            "Restore it, or choose another --output for a new run."
        )
    if state.step > data.total_steps:
        raise UsageError(
            f"cannot resume: the run has taken {state.step} steps, more than --epochs "
            f"{args.epochs} allows; raise --epochs"
        )
    if state.step >= data.last_step:
        # A finished run keeps its result. If the code or the validation images have changed since,
        # `finished_result` raises an error.
        digests = code_digest(HERE), data.val_digest
        if result := finished_result(args.output, state.step, *digests):
            return result
    say(f"resuming {args.output} at step {state.step}")
    return train(args, restore_model(args, state), data, state, trainer_class)


def train(
    args: Namespace, model: nn.Module, data: Data, state: Checkpoint, trainer_class: type[Trainer]
) -> dict[str, Any]:
    """Check the batch size, then train to the end. Both `start` and `resume` call this."""
    if data.steps_per_epoch == 0:
        raise UsageError(
            f"a step of {args.global_batch_size:,} images is larger than the "
            f"{len(data.train.labels):,} training images; "
            "lower --batch-size or --global-batch-size"
        )
    if args.global_batch_size < 2 * world_size():
        raise UsageError(
            "BatchNorm needs two images or more per replica; "
            "raise --batch-size or --global-batch-size"
        )
    state.settings, state.train_digest = flags.to_save(args), data.digest
    args.output.mkdir(parents=True, exist_ok=True)  # on the other machines too

    with open_log(args, state.log) as log:
        trainer = trainer_class(args, model, data, state, log)
        log.flags = {**log.flags, "precision": trainer.precision}  # in place of "auto"
        say(
            f"device {args.device}, precision {trainer.precision}, processes {world_size()}\n"
            f"recipe {args.recipe}: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {args.learning_rate:g}\n"
            f"{len(data.train.labels):,} training and {len(data.test.labels):,} validation images "
            f"in {len(data.classes)} classes"
        )
        scorecard = trainer.fit()
        return finish(args, model, data, state, log, scorecard)


def evaluate(args: Namespace, state: Checkpoint) -> dict[str, Any]:
    data = open_data(args)
    if state.classes != data.classes:
        raise UsageError(
            "the checkpoint was trained on different classes from those in --data-dir; "
            "point --data-dir at the data set that it was trained on"
        )
    model = restore_model(args, state)
    log = open_log(args, {"code": state.log.get("code", [])})
    say(f"evaluating {args.evaluate} on {len(data.test.labels):,} images")
    return finish(args, model, data, state, log, validate(model, data))


# Helpers for `start`, `resume` and `evaluate`


def open_data(args: Namespace) -> Data:
    seed_everything(args.seed)  # so that a random split is the same on every rank and in a resume
    data = Data(*create_datasets(args), args)
    if len(set(gather((data.digest, data.val_digest)))) > 1:
        raise UsageError("the replicas have different data; copy the same files to each --data-dir")
    return data


def open_model(args: Namespace, num_classes: int) -> nn.Module:
    torch.manual_seed(args.seed)
    model = create_model(args, num_classes).to(args.device)
    return model if model.training else model.train()  # some libraries return it in eval mode


def restore_model(args: Namespace, state: Checkpoint) -> nn.Module:
    """Load the checkpoint's model, and check that it still gives the outputs that were saved."""
    model = open_model(args, len(state.classes))
    checkpoint.restore_weights(state, model)
    return model


@torch.no_grad()
def takes_small_images(model: nn.Module, data: Data) -> bool:
    try:
        with evaluating(model):
            model(shrink(normalise(data.train.images[:1])))
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


def open_log(args: Namespace, saved: dict[str, Any]) -> Log:
    folder = args.output if rank() == 0 else None
    return Log(EXAMPLE, folder, vars(args), code_digest(HERE), args.device, saved)


def finish(
    args: Namespace, model: nn.Module, data: Data, state: Checkpoint, log: Log, scorecard: Scorecard
) -> dict[str, Any]:
    """Write predictions.csv and result.json. All ranks call this together."""
    details = {
        **extra_metrics(scorecard),
        "model": f"{type(model).__name__}, recipe {args.recipe}",
        "step": state.step,
        "total_steps": None if args.evaluate else data.total_steps,
        "data_digest": state.train_digest,
        "val_digest": data.val_digest,
    }
    if args.tta:
        scores = validate(model, data, tta=True, if_unsure=args.lazy_validation).scores
        details["top1_tta"] = scores.top1
        say(f"with test-time augmentation: {scores.describe(len(data.classes))}")
    return log.finish(scorecard, args.evaluate or args.output / NAME.format(0), details)


def run(argv: Sequence[str], trainer_class: type[Trainer] = Trainer) -> dict[str, Any]:
    """One rank's part of the job. Only rank 0 reads the checkpoint, so no shared disk is needed."""
    requested, folder, saved = flags.parse_preliminary(argv), Path(), None
    with ExitStack() as lock:
        if rank() == 0:
            claim = run_folder(requested.output, flags.RUNS, NAME.format("*"), requested.resume)
            folder = lock.enter_context(claim)
            if requested.resume or requested.evaluate:
                saved = checkpoint.read(requested.evaluate or folder / NAME.format(0))
        folder, saved = gather((folder, saved))[0]  # all take rank 0's
        argv = [*argv, f"--num-replicas={world_size()}"]  # torchrun's count overrides the flag
        args = flags.parse(argv, saved.settings if saved else {}, folder)
        if not saved:
            return start(args, trainer_class)
        return evaluate(args, saved) if args.evaluate else resume(args, saved, trainer_class)


def load_classifier(path: Path, device: str = "cpu") -> tuple[nn.Module, list[str], Namespace]:
    """For other programs: a checkpoint's model in eval mode, its classes and its flags."""
    state = checkpoint.read(Path(path))
    args = flags.parse([f"--device={device}"], state.settings)
    return restore_model(args, state).eval(), state.classes, args


@flags.short_errors()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return the content of result.json, and the folder as `run_folder`."""
    argv = sys.argv[1:] if argv is None else argv
    args = flags.parse_preliminary(argv, __doc__)
    if "LOCAL_RANK" in os.environ:  # torchrun has started the replicas
        replicas.set_up_device(args.device, int(os.environ["LOCAL_RANK"]))
        with replicas.process_group(args.device):
            return run(argv)
    if args.num_replicas > 1:
        return replicas.spawn(partial(run, argv), args.device, args.num_replicas)
    replicas.set_up_device(args.device)
    return run(argv)


if __name__ == "__main__":
    main()
