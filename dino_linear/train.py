"""Evaluate a frozen backbone on an image folder, by a linear probe and by k-NN.

  python train.py --data DIR
  python train.py --data DIR --weights timm/resnet50.a1_in1k
  torchrun --standalone --nproc-per-node 2 train.py --data DIR --augment --lr 0.001

The backbone turns each image into a vector of features, once, and a cache keeps them for later
runs. The probe is one linear layer, the head, which learns the classes from those features.
With --augment, new random crops go through the backbone in every step instead.

Without --lr, the head sees standardised features, so that one learning rate suits any backbone:
see head.py. --evaluate also scores a linear head that DINO's own scripts have trained.
"""

from __future__ import annotations

import gc
import io
import math
import sys
from argparse import Namespace
from collections import OrderedDict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/
if __name__ == "__main__":
    gc.disable()  # garbage collection slows the imports by two seconds; the last lines enable it

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torchvision.transforms import InterpolationMode, v2

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch  # copy common/ too
from common.locking import run_folder
from common.meters import Log, code_digest, finished_result, gather, progress, rank, say, world_size

import checkpoint
import fingerprint
import flags
import job
from checkpoint import Checkpoint
from data import Data, seed_everything, upload
from features import Batch, Extractor, FeatureSet
from flags import BASE_BATCH, Argv, Command, UsageError
from head import Standardised, folded, linear_head, load_head, standardise_and_choose_lr
from images import (
    File,
    ImageFiles,
    RandomCrop,
    Split,
    dataset_digest,
    list_for_scoring,
    list_for_training,
)
from knn import knn_top1
from model import Backbone, load_network, tokens_for
from published import published_flags

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate, predict.py and export.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Namespace) -> tuple[ImageFiles, ImageFiles, Sequence[str]]:
    """Two lists of image files with their transforms, and the class names.

    Only --augment uses the training transform. All cached features use the validation transform.
    """
    size = args.image_size
    interpolation = args.interpolation if args.timm_model else "bilinear"  # as in DINO's script
    augment = [
        RandomCrop(size, args.scale, args.whole_image),
        v2.PILToTensor(),
        v2.Resize((size, size), InterpolationMode(interpolation)),
        v2.RandomHorizontalFlip(args.hflip),
    ]
    if args.evaluate:  # the training set goes unused, and the folder need not have one
        train = val = list_for_scoring(args.data_path, args.split, say)
    else:
        train, val = list_for_training(args.data_path, args.val_fraction, say)
    train_set = ImageFiles(train, v2.Compose(augment))
    return train_set, ImageFiles(val, validation_transform(args)), train.classes


def validation_transform(args: Namespace) -> Callable:
    """How a PIL image is prepared for the backbone, here and in predict.py."""
    size, interpolation = args.image_size, InterpolationMode(args.interpolation)
    resize = v2.Resize(args.resize or (size, size), interpolation)
    return v2.Compose([resize, v2.CenterCrop(size), v2.PILToTensor()])


def create_backbone(args: Namespace) -> nn.Module | None:
    """Any module from normalised images (N, 3, size, size) to features (N, width)."""
    return None  # None loads the network that --pretrained_weights names


def create_head(args: Namespace, width: int) -> nn.Module:
    """Any module from features (N, width) to logits (N, --num_labels).

    Without --lr and --augment, the features are standardised before they reach it.
    """
    return linear_head(width, args.num_labels, args.seed)


def create_optimizer(head: nn.Module, args: Namespace) -> Optimizer:
    """Any optimizer. `learning_rate` sets its first group's rate, and others keep their ratio."""
    return torch.optim.SGD(head.parameters(), momentum=0.9)


def learning_rate(args: Namespace, step: int, steps_per_epoch: int) -> float:
    """The learning rate of step 0, 1, 2...: --lr, scaled by the batch size, with cosine decay."""
    decay = (1 + math.cos(math.pi * step / (args.epochs * steps_per_epoch))) / 2
    return args.lr * args.global_batch_size / BASE_BATCH * decay


def compute_losses(logits: Tensor, labels: Tensor, args: Namespace) -> Tensor:
    """Each image's loss, so that classes can be weighted: (N, outputs) and (N,) to (N,)."""
    return F.cross_entropy(logits, labels, reduction="none")


def to_probabilities(logits: Tensor) -> Tensor:
    """What predict.py and an exported model report, from logits (N, classes)."""
    return logits.softmax(1)


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's prediction."""
    return {}


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    One process trains on cached features. Under --augment, each process of the job, called a
    rank, passes its shard of every batch through the backbone, and has its own copy of the head.
    """

    def __init__(
        self, head: nn.Module, extractor: Extractor, data: Data, state: Checkpoint, log: Log
    ) -> None:
        self.args = args = flags.changed(extractor.args, lr=state.chosen_lr)  # given or chosen
        self.head, self.extractor, self.data = head, extractor, data
        self.state, self.log = state, log  # `state.step` says how far training has come
        self.steps_per_epoch = data.steps_per_epoch(args)
        # Divide by the full batch size, so that an image's weight in the loss is the same in any
        # shard, and in a short last batch.
        full_batch = min(args.global_batch_size, len(data.train_set))
        self.loss_weights = data.image_weights(args.balance_classes) / full_batch
        self.meter = ScoreMeter(args.device)

        self.optimizer = create_optimizer(head, args)
        rates = [group["lr"] for group in self.optimizer.param_groups]
        self.rate_ratios = [rate / rates[0] if rates[0] else 1 for rate in rates]
        if state.optimizer:
            checkpoint.restore_optimizer(state.optimizer, self.optimizer)

    def step(self, features: Tensor, labels: Tensor, indices: Tensor) -> None:
        """Update the head once. No gradient reaches the backbone: its features are just numbers."""
        logits = self.head(features)
        losses = compute_losses(logits, labels, self.args)
        if losses.shape != labels.shape:
            raise UsageError("compute_losses must return a loss for each image, not their mean")
        loss = (losses * upload(self.loss_weights[indices], self.args.device)).sum()
        self.optimizer.zero_grad()
        loss.backward()
        for weight in self.head.parameters():
            if world_size() > 1 and weight.grad is not None:
                dist.all_reduce(weight.grad)  # the sum of the shards' gradients is the batch's
        self.optimizer.step()
        self.meter.add(logits, labels, losses.sum())  # the log has the unweighted loss

    def augmented(self, epoch: int, batches: Sequence[Tensor]) -> Generator[Batch, None, None]:
        """The features of fresh crops, for this rank's shard of each batch."""
        extractor, data = self.extractor, self.data
        shards = [batch[rank() :: world_size()].split(extractor.chunk) for batch in batches]
        wanted = (chunk.tolist() for shard in shards for chunk in shard)
        with closing(extractor.loader.batches(data.train_set, wanted, epoch)) as loaded:
            for shard in shards:
                chunks = [next(loaded) for _ in shard]  # each is (images, their indices)
                features = torch.cat([extractor(images) for images, _ in chunks])
                indices = torch.tensor([i for _, own in chunks for i in own], dtype=torch.long)
                yield features, upload(data.labels[indices], self.args.device), indices

    def train_epoch(self, epoch: int, last_step: int, cached: FeatureSet | None) -> None:
        """Train the rest of an epoch, up to `last_step`, on `cached` features or on fresh crops."""
        args, state, speed = self.args, self.state, self.log.throughput
        first_step = (epoch - 1) * self.steps_per_epoch
        done = state.step - first_step  # steps of this epoch that were taken before a resume
        order = self.data.global_batches(args, epoch)[done : last_step - first_step]
        batches = (cached.take(each) for each in order) if cached else self.augmented(epoch, order)
        # The saved sums of an interrupted epoch cover all ranks, so only rank 0 restores them.
        self.meter = ScoreMeter(args.device, state.train_sums if done and rank() == 0 else None)
        self.head.train()

        title, every = f"epoch {epoch}/{args.epochs}", args.print_freq if args.augment else None
        speed.start()
        with closing(batches):
            for indices in progress(order, title, self.steps_per_epoch, done=done, every=every):
                features, labels, kept_indices = next(batches)  # without unreadable images
                # Seed any dropout in the head. The 1 makes these seeds differ from the crops'.
                seed_everything(args.seed, state.step, rank(), 1, gpus=args.device != "cpu")
                rate = learning_rate(args, state.step, self.steps_per_epoch)
                for group, ratio in zip(self.optimizer.param_groups, self.rate_ratios):
                    group["lr"] = rate * ratio
                self.step(features, labels, kept_indices)
                speed.step(len(indices))
                state.step += 1
                if state.step % 50 == 0:  # not more often: reading the loss waits for the GPU
                    self.add_up_meters()
        speed.stop()
        self.add_up_meters()

    def add_up_meters(self) -> None:
        """Sum the meters of all ranks. A diverged run stops here, and keeps its last checkpoint."""
        self.state.train_sums = [sum(each) for each in zip(*gather(self.meter.sums.tolist()))]
        if not math.isfinite(self.state.train_sums[0]):
            raise UsageError(f"the loss is not finite by step {self.state.step}; lower --lr")

    def fit(self, train: FeatureSet | None, val: FeatureSet | None) -> None:
        """Take the remaining steps, and validate after each epoch. Only rank 0 has features."""
        args, state, length = self.args, self.state, self.steps_per_epoch
        last_step = max(self.data.last_step(args), state.step)
        epochs_done = self.log.logged_step // length  # trained and validated
        # Normally the next epoch follows the log. The second term covers a log that lost rows.
        first_epoch = max(epochs_done + 1, math.ceil(state.step / length))
        for epoch in range(first_epoch, math.ceil(last_step / length) + 1):
            self.train_epoch(epoch, last_step, None if args.augment else train)
            if val:  # on rank 0
                self.end_epoch(epoch, val)

    def end_epoch(self, epoch: int, val: FeatureSet) -> None:
        """Validate, log and save an epoch, or the part of one that --max-steps left."""
        args, state, log = self.args, self.state, self.log
        head = folded(self.head.eval())  # with the standardising merged in, for raw features
        scorecard = validate(head, val, self.data.classes)
        rate = learning_rate(args, state.step - 1, self.steps_per_epoch)
        train_scores = Scores.from_sums(*(state.train_sums or []))
        is_shown = args.augment or epoch % args.print_freq == 0
        with nullcontext() if is_shown else redirect_stdout(io.StringIO()):
            log.add_epoch(epoch, args.epochs, state.step, rate, train_scores, scorecard)

        state.state_dict, state.log = head.state_dict(), log.state()
        state.standardised = None if head is self.head else self.head.state_dict()
        # The outputs for a fixed image, which the code that loads the checkpoint must reproduce.
        state.fingerprint = fingerprint.take(head, self.extractor.sample)
        state.optimizer = {"class": type(self.optimizer).__name__, **self.optimizer.state_dict()}
        log.remove_result()
        checkpoint.write(state, args, self.steps_per_epoch)
        log.write_metrics()


@torch.no_grad()
def validate(head: nn.Module, val: FeatureSet, classes: Sequence[str]) -> Scorecard:
    """Score every validation image once, with a head in eval mode."""
    rows = []
    for features, labels, indices in val.chunks():
        rows += score_batch(indices.tolist(), head(features), labels)
    scorecard = Scorecard(classes, rows)
    if not math.isfinite(scorecard.scores.loss):
        raise UsageError("the validation loss is not finite: the weights diverged; lower --lr")
    return scorecard


# A command does one of three things: it starts a run, resumes one, or evaluates a checkpoint.


def start(command: Command) -> dict[str, Any]:
    """Begin a new run. Its defaults follow from the weights, and then from the data."""
    args = command.for_new_run(world_size())  # `command` remembers the defaults of each call
    checkpoint.refuse_kept_heads(args.output)
    own = own_backbone(args)
    data = open_data(command.for_new_head(backbone_defaults(command, own)))
    args = command.parse(**data.default_flags())
    backbone = Backbone(*load_network(own, args), args)
    seed_everything(args.seed)
    head = create_head(args, backbone.width)
    return probe(backbone, head, data, Checkpoint({}, data.classes, chosen_lr=args.lr))


def resume(command: Command, state: Checkpoint) -> dict[str, Any]:
    """Continue from the checkpoint, with its flags."""
    if state.optimizer is None:
        raise UsageError("cannot resume: the checkpoint contains no optimizer state")
    if state.ipu:
        raise UsageError("cannot resume: the optimizer's state is from an IPU; use train_ipu.py")
    args = command.for_resume(state.settings, world_size())
    data = open_data(args)
    data.check_resume(state, args)
    backbone, head = restore(command, own_backbone(args), state, data.val_set.transform)
    if state.standardised:  # continue with the head as it trained, not with the folded one
        head = load_head(head, backbone.width, state.standardised)
    return probe(backbone, head, data, state)


def probe(backbone: Backbone, head: nn.Module, data: Data, state: Checkpoint) -> dict[str, Any]:
    """Extract the features, train the head on them, and score both the head and k-NN."""
    extractor = Extractor(backbone, data.val_set.transform)
    val_extractor, args = extractor.for_validation(), extractor.args
    # Note the training files, and drop the validation files that are copies of them.
    data.record_in(state, extractor.digests(data.train_set))
    data.leave_out_seen(state, args, val_extractor.digests(data.val_set))
    if state.step >= data.last_step(args):  # reuse the result, unless the code or data changed
        digests = code_digest(HERE), dataset_digest(data.val_set)
        if result := finished_result(args.output, state.step, *digests):
            return result
    state.settings = flags.to_save(args)
    state.backbone, state.features = backbone.record(), backbone.feature_flags()

    with open_log(extractor, state.log) as log:
        # Only rank 0 gets these, and the others None. --augment needs them too, for k-NN.
        train = extractor.features(data.train_set)
        val = val_extractor.features(data.val_set)
        if not args.augment:
            job.leave_group()  # the backbone's work is done, and rank 0 continues alone
            if not train:  # any other rank
                return {}
        if train and state.chosen_lr is None:  # a new run without --lr
            head, state.chosen_lr = standardise_and_choose_lr(
                head, *train.mean_and_variance(), args
            )
        state.chosen_lr = job.broadcast(state.chosen_lr)
        trainer = Trainer(head.to(args.device), extractor, data, state, log)
        announce(trainer)
        trainer.fit(train, val)
        if not (train and val):  # any rank but 0
            return {}

        knn = knn_top1(train, val, backbone.last_class_token())  # on that slice of the features
        say(f"k-NN: top-1 {knn:.2f}%")
        scorecard = validate(folded(head.eval()), val, data.classes)  # `fit` may not have validated
        details = {"knn_top1": knn, "chosen_lr": state.chosen_lr, **extra_metrics(scorecard)}
        details["total_steps"] = args.epochs * data.steps_per_epoch(args)
        details |= run_details(extractor, data, state, train, val)
        return log.finish(scorecard, args.output / checkpoint.NAME, details, data.val_paths())


def evaluate(command: Command, path: Path, state: Checkpoint) -> dict[str, Any]:
    """Score the checkpoint that --evaluate names, on images that it has not trained on."""
    own = inherit_backbone(command, state)
    data = open_data(command.parse(), state.classes)
    backbone, head = restore(command, own, state, data.val_set.transform)
    extractor = Extractor(backbone, data.val_set.transform).for_validation()
    args = extractor.args
    data.leave_out_seen(state, args, extractor.digests(data.val_set))

    with open_log(extractor, {"code": state.log.get("code", [])}) as log:
        say(f"evaluating {path} on {len(data.val_set):,} images")
        if not (val := extractor.features(data.val_set)):
            return {}
        scorecard = validate(head.to(args.device), val, data.classes)
        details = extra_metrics(scorecard) | run_details(extractor, data, state, val)
        return log.finish(scorecard, path, details, data.val_paths())


# Helpers of those three


def open_data(args: Namespace, known_classes: list[str] | None = None) -> Data:
    seed_everything(args.seed)  # so that a random split is the same on every rank and start
    train_set, val_set, classes = create_datasets(args)
    if known_classes and known_classes != list(classes):  # the folder may lack some of them
        val_set = ImageFiles(val_set.split._replace(classes=known_classes), val_set.transform)
    return Data(train_set, val_set, known_classes or classes, args)


def own_backbone(args: Namespace) -> nn.Module | None:
    seed_everything(0)  # a random backbone is then the same in every run
    return create_backbone(args)


def backbone_defaults(command: Command, own: nn.Module | None) -> dict[str, Any]:
    """The defaults for features and preprocessing, from the backbone's published config files."""
    if own is not None:
        return {"n_last_blocks": 1}
    user_chose_crop = bool(command.explicit & {"resize", "whole_image"})
    return published_flags(command.parse().pretrained_weights, exact=not user_chose_crop)


def inherit_backbone(command: Command, saved: Checkpoint) -> nn.Module | None:
    """Make a saved head's flags the defaults. Return create_backbone's network, if there is one."""
    own = own_backbone(command.inherit(saved.settings))
    is_ours = saved.classes is not None  # another script's head names no classes
    if own is None and "pretrained_weights" not in {*saved.settings, *command.explicit}:
        raise UsageError("this head does not name its backbone; give --pretrained_weights")
    command.for_backbone(saved.settings if is_ours else backbone_defaults(command, own))
    return own


def restore(
    command: Command, own: nn.Module | None, saved: Checkpoint, transform: Callable
) -> tuple[Backbone, nn.Module]:
    """The checkpoint's backbone and head, if this code still gives the outputs that it saved."""
    args = command.parse()
    network, info = load_network(own, args)
    saved.check_weights(info.digest, args.pretrained_weights if own is None else "create_backbone")
    if saved.classes is None and "n_last_blocks" not in command.explicit:  # another script's head
        args = command.parse(**tokens_for(saved.state_dict["weight"].shape[1], info, args))
    backbone = Backbone(network, info, args)
    head = load_head(create_head(args, backbone.width), backbone.width, saved.state_dict)
    if saved.fingerprint:
        as_trained, checked = flags.as_trained(args, saved.settings), backbone
        if as_trained != args:  # the command asks for other preprocessing
            checked = Backbone(*load_network(own, as_trained), as_trained)
            transform = validation_transform(as_trained)
        fingerprint.check(saved.fingerprint, head, fingerprint.sample(checked, transform))
    return backbone, head


@contextmanager
def open_log(extractor: Extractor, saved: dict[str, Any]) -> Iterator[Log]:
    """Start the run's log, and say how the features are made."""
    args = extractor.args
    folder, values = args.output if rank() == 0 else None, flags.plain(vars(args))
    with Log(checkpoint.EXAMPLE, folder, values, code_digest(HERE), args.device, saved) as log:
        if folder:
            log.enter_context(job.also_printing_to(folder / args.log))
        view = ", ".join(f"{name} {value}" for name, value in flags.preprocessing(args).items())
        say(
            f"device {args.device}, precision {args.precision}, processes {world_size()}\n"
            f"{extractor.backbone.describe()}\npreprocessing: {view}"
        )
        yield log


def announce(trainer: Trainer) -> None:
    args, data = trainer.args, trainer.data
    first_rate = learning_rate(args, 0, trainer.steps_per_epoch)
    inputs = " on standardised features" if isinstance(trainer.head, Standardised) else ""
    say(
        f"head: epochs {args.epochs}, global batch {args.global_batch_size}, "
        f"learning rate {first_rate:.4g}{inputs}\n{data.describe(args)}"
    )
    if trainer.state.step:
        say(f"resuming {args.output} at step {trainer.state.step}")


def run_details(extractor: Extractor, data: Data, state: Checkpoint, *splits: FeatureSet) -> dict:
    """For result.json."""
    kind = "linear" if state.state_dict.keys() == {"weight", "bias"} else "own"
    return {
        **data.details(state),
        "model": f"{kind} head on {extractor.backbone.name()}",
        "skipped_pictures": sum(len(each.labels) - len(each.readable()) for each in splits),
        "extraction_images_per_second": extractor.throughput.overall() or None,
    }


# For other programs, and for the command line


def load_classifier(
    path: Path, device: str = "cpu", **given: Any
) -> tuple[nn.Module, list[str], Namespace]:
    """For predict.py and export.py: the head on its backbone, its classes and its flags.

    Backbone and preprocessing flags in `given` override the saved ones.
    """
    command = Command(flags.build_parser(), [], device=device, **given)
    state = checkpoint.read(checkpoint.find(path))
    if state.own_transform and not state.fingerprint and not {*flags.PREPROCESSING} <= {*given}:
        raise UsageError(
            "this run used a custom validation transform; describe it by giving all of "
            "--image-size, --resize, --interpolation, --mean and --std"
        )
    own = inherit_backbone(command, state)
    backbone, head = restore(command, own, state, validation_transform(command.parse()))
    args = backbone.args
    classes = state.classes or [str(output) for output in range(args.num_labels)]
    return nn.Sequential(OrderedDict(backbone=backbone, head=head)).to(args.device), classes, args


def training_sets(path: Path) -> list[tuple[int, float]]:
    """For export.py: the number of images and the --val-fraction of each known training set."""
    state = checkpoint.read(checkpoint.find(path))
    own = (state.train_count, state.settings.get("val_fraction", 0.2))
    return [own] if state.train_count else []


def cached_features(paths: Sequence[Path], **given: Any) -> tuple[Tensor, list[int]]:
    """For other programs: the features (N, width) of the readable images, and their indices.

    `given` has the flags, including `data_path`. A run with the same flags shares this cache.
    """
    command = Command(flags.build_parser(), [], skip_bad_images=True, **given)
    own = own_backbone(command.parse())
    args = command.for_new_head(backbone_defaults(command, own))
    job.set_up_device(args.device)
    extractor = Extractor(Backbone(*load_network(own, args), args), validation_transform(args))
    split = Split(args.data_path, [File(str(path.absolute()), "") for path in paths], [""])
    found = extractor.features(ImageFiles(split, extractor.transform))
    assert found
    features = torch.cat([rows.cpu() for rows, _, _ in found.chunks()])
    return features, found.readable().tolist()


@flags.short_errors()
def main(argv: Argv = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    command = Command(flags.build_parser(__doc__), argv)
    args = command.parse()
    if not args.data_path:
        raise UsageError("name the folder of images with --data DIR")
    if args.evaluate and args.resume:
        raise UsageError("--evaluate and --resume exclude each other")
    if args.split == "test" and not args.evaluate:
        raise UsageError("--split test is for --evaluate; training validates on val/")

    job.set_up_device(args.device)
    with job.exiting_on_sigterm(), job.process_group(args.device), ExitStack() as lock:
        folder = path = state = None
        if rank() == 0:  # the other ranks need no access to the run folder
            claimed = run_folder(args.output, flags.RUNS, checkpoint.NAME, args.resume)
            folder = lock.enter_context(claimed)
            if args.resume or args.evaluate:
                path = checkpoint.find(args.evaluate or folder)
                state = checkpoint.read(path)
        folder, path, state = job.broadcast((folder, path, state))
        command.parse(output=folder)  # a default for every later `parse`
        if not (path and state):  # no checkpoint
            return start(command)
        return resume(command, state) if args.resume else evaluate(command, path, state)


if __name__ == "__main__":
    gc.freeze()  # imported objects are never freed, so the garbage collector can skip them
    gc.enable()
    main()
