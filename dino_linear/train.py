"""Judge a frozen backbone on an image folder, by a linear probe and by k-NN.

  python train.py --data DIR
  python train.py --data DIR --weights timm/resnet50.a1_in1k
  torchrun --standalone --nproc-per-node 2 train.py --data DIR --augment --lr 0.001

The backbone turns each image into a vector of features, once, and a cache keeps them for later
runs. The probe is one linear layer, the head, which learns the classes from those features.
"""

from __future__ import annotations

import io
import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, nullcontext, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common.accuracy import Predictions, Scorecard, ScoreMeter
from common.meters import Log, code_digest, progress, say

import checkpoint
import harness
import plumbing
import ranks
import search
import start
from checkpoint import Checkpoint
from data import Data, global_batches, image_weights, open_loader
from features import Batch, Extractor, FeatureSet, upload
from flags import BASE_BATCH, Config
from image_files import Preprocessing, read_folder
from image_folder import CropAndFlip, ImageDataset
from knn import knn_top1
from plumbing import UsageError
from ranks import from_launcher

# The seams: the functions that you edit to make this example yours. Training, resuming,
# --evaluate, predict.py and export.py all go through them. EDITS.md has worked examples.


def create_datasets(args: Config) -> tuple[ImageDataset | None, ImageDataset, Sequence[str]]:
    """Two lists of image files with their transforms, and the class names.

    Only --augment uses the training transform. Cached features all come from validation's.
    """
    train, val, classes = read_folder(args.data_path, args)  # under --evaluate, `train` is None
    interpolation = args.interpolation if args.timm_model else "bilinear"  # as DINO trains
    augment = CropAndFlip(
        args.image_size, args.scale, args.hflip, 0, interpolation, args.whole_image
    )
    train_set = ImageDataset(train, augment) if train else None
    return train_set, ImageDataset(val, args.preprocessing.crop), classes


def create_backbone() -> nn.Module | None:
    """Any module from normalised images (N, 3, size, size) to features (N, width)."""
    return None  # take --pretrained_weights


def create_optimizer(head: nn.Linear) -> Optimizer:
    """Any optimizer that treats each weight alone. The loop sets its learning rate."""
    return torch.optim.SGD(head.parameters(), momentum=0.9, fused=not head.weight.is_mps)


def compute_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's loss, so that classes can be weighted: (N, outputs) and (N,) to (N,)."""
    return F.cross_entropy(logits, labels, reduction="none")


def extra_metrics(scorecard: Scorecard) -> dict[str, Any]:
    """More numbers for result.json. `scorecard.rows` has each validation image's answer."""
    return {}


def learning_rate(args: Config, step: int, steps_per_epoch: int) -> float:
    """The learning rate of step 0, 1, 2...: --lr, scaled by the batch, on a cosine to zero."""
    assert args.lr is not None
    decay = (1 + math.cos(math.pi * step / (args.epochs * steps_per_epoch))) / 2
    return args.lr * args.global_batch_size / BASE_BATCH * decay


def checked_losses(logits: Tensor, labels: Tensor) -> Tensor:
    losses = compute_losses(logits, labels)
    if losses.shape != labels.shape:
        raise UsageError("compute_losses must return a loss for each image, not their mean")
    return losses


class Trainer:
    """The training loop, from one `step` up to the whole run in `fit`.

    One process trains on cached features. Under --augment, each process of the job, called a
    rank, passes its shard of every batch through the backbone, and has its own copy of the head.
    """

    def __init__(
        self,
        args: Config,
        head: nn.Linear,
        extractor: Extractor,
        data: Data,
        state: Checkpoint,
        log: Log,
    ) -> None:
        self.args, self.head, self.extractor, self.data = args, head, extractor, data
        self.state, self.log = state, log  # `state.step` is the position
        self.steps_per_epoch = data.steps_per_epoch
        # An image has the same weight however the batch is sharded, and in a short last batch.
        full_batch = min(args.global_batch_size, len(data.train_set))
        self.weights = image_weights(data.train_labels, args.balance_classes) / full_batch
        self.crops = open_loader(data.train_set, args, extractor.device)
        self.meter = ScoreMeter(extractor.device)
        self.sigterm = ranks.Sigterm()

        self.optimizer = create_optimizer(head)
        first_rate = self.optimizer.param_groups[0]["lr"]  # other groups keep their ratio to it
        harness.adopt_optimizer(self.optimizer, head, first_rate, state.optimizer)

    def step(self, features: Tensor, labels: Tensor, indices: Tensor) -> None:
        """Update the head once. No gradient reaches the backbone: its features are just numbers."""
        logits = self.head(features)
        losses = checked_losses(logits, labels)
        loss = (losses * upload(self.weights[indices], losses.device)).sum()
        self.optimizer.zero_grad()
        loss.backward()
        if ranks.world_size() > 1:
            for weight in self.head.parameters():
                assert weight.grad is not None
                dist.all_reduce(weight.grad)  # the sum of the shards' gradients is the batch's
        self.optimizer.step()
        self.meter.add(logits, labels, losses.sum())

    def augmented(self, epoch: int, batches: Sequence[Tensor]) -> Iterator[Batch]:
        """The features of fresh crops, for this rank's shard of each batch."""
        shards = [batch[ranks.rank() :: ranks.world_size()] for batch in batches]
        chunks = [shard.split(self.extractor.chunk) for shard in shards]
        keys = ([(epoch, index) for index in part.tolist()] for parts in chunks for part in parts)
        loaded = self.crops.batches(keys)
        for parts in chunks:
            crops = [next(loaded) for _ in parts]
            features = torch.cat([self.extractor(each.images) for each in crops])
            indices = torch.cat([each.indices for each in crops])
            yield features, self.data.train_labels[indices].to(features.device), indices

    def train_epoch(self, epoch: int, steps: range, cached: FeatureSet | None) -> None:
        """Take these steps of an epoch, on `cached` features or else on fresh crops."""
        args, state, throughput = self.args, self.state, self.log.throughput
        done = steps.start - (epoch - 1) * self.steps_per_epoch
        order = global_batches(args, len(self.data.train_set), epoch)[done : done + len(steps)]
        batches = map(cached.take, order) if cached else self.augmented(epoch, order)
        # If the epoch was stopped midway, one rank carries its sums on.
        sums = state.train_sums if done and ranks.rank() == 0 else None
        self.meter = ScoreMeter(self.extractor.device, sums)

        title, every = f"epoch {epoch}/{args.epochs}", args.print_freq if args.augment else None
        shown = progress(steps, title, self.steps_per_epoch, done=done, every=every)
        throughput.start()
        for step, indices in zip(shown, order):
            rate = learning_rate(args, step, self.steps_per_epoch)
            harness.set_learning_rate(self.optimizer, rate)
            self.step(*next(batches))
            state.step = step + 1
            throughput.step(len(indices))
            if step % plumbing.CHECK_EVERY == 0:
                plumbing.check_finite(self.meter.total().scores().loss, step + 1)
            if ranks.anyone(self.sigterm.received)[0]:
                throughput.stop()
                self.agree_on_state()
                self.write_checkpoint()
                ranks.exit_after_saving(state.step)
        throughput.stop()

    def fit(self, train: FeatureSet | None, val: FeatureSet | None) -> None:
        """Take the remaining steps, and validate after each epoch. Only rank 0 has features."""
        args, state = self.args, self.state
        last_step = min(args.epochs * self.steps_per_epoch, args.max_steps or sys.maxsize)
        last_epoch = math.ceil(max(last_step, state.step) / self.steps_per_epoch)
        epochs_done = self.log.logged_step // self.steps_per_epoch  # trained and validated
        first_epoch = max(epochs_done + 1, math.ceil(state.step / self.steps_per_epoch))
        with self.sigterm, self.crops:
            for epoch in range(first_epoch, last_epoch + 1):
                end = min(epoch * self.steps_per_epoch, last_step)
                self.train_epoch(epoch, range(state.step, end), None if args.augment else train)
                self.agree_on_state()
                if val:
                    self.end_epoch(epoch, val)

    def end_epoch(self, epoch: int, val: FeatureSet) -> None:
        """Validate, log and save an epoch, or the part of one that --max-steps left."""
        args, step = self.args, self.state.step
        try:
            scorecard = validate(self.head, val, self.data.classes)
        except BaseException:  # Ctrl-C must not cost the epoch
            self.write_checkpoint()
            raise
        plumbing.check_scores(scorecard.scores)
        rate = learning_rate(args, step - 1, self.steps_per_epoch)
        train = ScoreMeter(torch.device("cpu"), self.state.train_sums).scores()
        is_shown = args.augment or epoch % args.print_freq == 0
        with nullcontext() if is_shown else redirect_stdout(io.StringIO()):
            self.log.add_epoch(epoch, args.epochs, step, rate, train, scorecard)
        self.write_checkpoint()

    def agree_on_state(self) -> None:
        """Give every rank the same state to save. A run that has diverged stops here, unsaved."""
        total = self.meter.total()
        plumbing.check_finite(total.scores().loss, self.state.step, self.head)
        self.state.train_sums = total.sums.tolist()
        skipped = ranks.gather(self.crops.skipped | self.extractor.skipped)
        self.state.skipped = sorted(set().union(*skipped))

    def write_checkpoint(self) -> None:
        if ranks.rank() == 0:
            self.state.state_dict = self.head.state_dict()
            self.state.optimizer = harness.optimizer_state(self.optimizer)
            self.state.log = self.log.state()
            checkpoint.write(self.state, self.args, self.steps_per_epoch)
            self.log.write_metrics()


@torch.no_grad()
def validate(head: nn.Linear, val: FeatureSet, classes: Sequence[str]) -> Scorecard:
    """Score every validation image once."""
    predictions = Predictions(classes, val.device)
    for features, labels, indices in val.chunks():
        predictions.add(indices, head(features), labels)
    return predictions.scorecard()


def probe(
    args: Config, extractor: Extractor, data: Data, state: Checkpoint, log: Log, job: ExitStack
) -> dict[str, Any]:
    """Extract the features, choose a learning rate, train the head, and score it beside k-NN."""
    backbone, rank = extractor.backbone, ranks.rank()
    head = start.first_head(args, backbone.width, state.state_dict).to(extractor.device)
    train = None if args.evaluate else extractor.features(data.train_set.images)
    val = extractor.features(data.val_set.images)
    if speed := extractor.throughput.overall():
        say(f"extracted {speed:,.1f} images/s")
    extractor.skipped = set().union(*ranks.gather(extractor.skipped))
    if args.evaluate or not args.augment:
        job.close()  # the backbone's work is done, and rank 0 goes on alone
        if rank > 0:
            return {}

    if not args.evaluate:
        if train and state.chosen_lr is None:
            rates = search.DINO_RATES if backbone.about.version else search.OTHER_RATES
            recipe = search.Recipe(create_optimizer, checked_losses, learning_rate)
            state.chosen_lr = search.choose_learning_rate(train, rates, recipe, args)
        args = replace(args, lr=ranks.broadcast(state.chosen_lr))
        Trainer(args, head, extractor, data, state, log).fit(train, val)
    if val is None:
        return {}

    scorecard = validate(head, val, data.classes)
    plumbing.check_scores(scorecard.scores)
    details = {**extra_metrics(scorecard), **start.run_details(backbone, data, state)}
    details["skipped_pictures"] = len(extractor.skipped.union(state.skipped if train else []))
    details["extraction_images_per_second"] = speed or None
    if train:
        details["chosen_lr"] = state.chosen_lr
        details["knn_top1"] = knn_top1(train, val, backbone.last_class_token())
        say(f"k-NN: top-1 {details['knn_top1']:.2f}%")
    path = args.evaluate or args.output / checkpoint.NAME
    return log.finish(scorecard, path, details, data.val_set.images.path)


def run(typed: dict[str, Any], device: torch.device, job: ExitStack) -> dict[str, Any]:
    """Start, resume or evaluate, as the command line's `typed` flags say."""
    is_first, code = ranks.rank() == 0, code_digest(HERE)
    with ExitStack() as stack:
        claimed: Any = stack.enter_context(start.claimed_folder(typed)) if is_first else None
        folder, saved = ranks.broadcast(claimed)
        if typed.get("resume") and saved.ipu:
            raise UsageError("cannot resume: momentum does not move from an IPU; use train_ipu.py")
        own = start.own_backbone(create_backbone)
        args = start.configure({**typed, "output": folder}, saved, own, ranks.world_size())
        data = Data(create_datasets, args)
        args, backbone = start.load_backbone(start.fit_to_data(args, data), own, saved)
        if args.resume and (result := start.result_if_finished(args, saved, data, code)):
            return result
        state = saved if args.evaluate else start.state_to_train(args, saved, data, backbone.about)
        args = start.fit_to_machine(args, device)  # after that, so that "auto" is saved
        extractor = Extractor(backbone, data.val_set.transform, args, device)

        log = stack.enter_context(start.open_log(args, state, code, device, is_first))
        start.announce(args, ranks.world_size(), data, backbone, state)
        return probe(args, extractor, data, state, log, job)


def load_classifier(
    path: Path, typed: dict[str, Any]
) -> tuple[nn.Module, list[str] | None, Preprocessing]:
    """For predict.py and export.py: a checkpoint's head on its backbone."""
    own = start.own_backbone(create_backbone)
    return start.load_classifier(own, path, typed, code_digest(HERE))


def parse_args(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """The flags that were typed. The rest depend on the weights or the checkpoint."""
    for word in sys.argv[1:] if argv is None else argv:
        if word.partition("=")[0] in ("--di", "--replica", "--compile-only"):  # the original's
            raise UsageError(f"{word} is for IPUs: use train_ipu.py")
    return start.checked(plumbing.typed_flags(Config, __doc__, argv, usage="--data DIR [flags]"))


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    typed = parse_args(argv)
    device = plumbing.choose_device(typed.get("device", "auto"), from_launcher("LOCAL_RANK", 0))
    rank, size = from_launcher("RANK", 0), from_launcher("WORLD_SIZE", 1)
    with ExitStack() as job:
        # The other ranks may wait long for rank 0, which may itself wait for the cache's lock.
        job.enter_context(ranks.process_group(device, rank, size, seconds=12 * 3600))
        return run(typed, device, job)


if __name__ == "__main__":
    main()
