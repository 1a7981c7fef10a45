"""Judge a frozen backbone on an image folder, by a linear probe and by k-NN.

  python train.py --data_path DIR
  python train.py --data_path DIR --pretrained_weights dino_deitsmall16_pretrain.pth
  python train.py --data_path DIR --pretrained_weights timm/resnet50.a1_in1k
  torchrun --standalone --nproc-per-node 2 train.py --data_path DIR --augment --lr 0.001

Each image goes through the backbone once, and its features are kept for later runs.
"""

from __future__ import annotations

import argparse
import math
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from common.meters import Scores, Throughput  # copy common/ with this folder

from dino_backbone import feature_width, last_class_token
from dino_extract import Extractor, broadcast, gather
from dino_features import FeatureSet, knn_top1
from dino_flags import CACHE, Config, build_parser
from dino_head import MOMENTUM, HeadMeter, Heads, hold_out, rate_factor, score
from dino_machine import choose_precision, choose_workers, tune
from dino_run import Run
from dino_sweep import Sweep, rates_to_try
from dino_weights import open_safely
from image_folder import BAD
from plumbing import (
    Sigterm,
    UsageError,
    agreed_precision,
    at_least,
    choose_device,
    flag_group,
    naming_lost_peers,
    parse_flags,
    safe_printing,
    short_errors,
)

Batch = tuple[Tensor, Tensor, Tensor]  # features, labels, and the images' indices

# Two seams. "Make it yours" in README.md shows them, with those for the backbone and the data.


def create_optimizer(heads: Heads) -> Optimizer:
    """Any optimizer that treats each weight alone. The loop sets its learning rate."""
    return torch.optim.SGD(heads.parameters(), momentum=MOMENTUM, fused=True)


def compute_losses(logits: Tensor, labels: Tensor) -> Tensor:
    """Each image's loss: (N, outputs) and (N,) to (N,)."""
    return F.cross_entropy(logits, labels, reduction="none")


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "features")
    flag("--cache_dir", Path, CACHE, "folder that keeps the features between runs")
    flag("--augment", bool, False, "train on random crops, through the backbone in every step")
    flag = flag_group(parser, "machine")
    whole = "images per step at any rank count (default: --batch_size x --ga x ranks, or 256)"
    flag("--global_batch_size", at_least(1), None, whole)
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    precision = "the backbone's number format; auto uses mixed precision where the hardware has it"
    flag("--precision", str, "auto", precision, choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "compile the backbone with torch.compile")
    for word in sys.argv[1:] if argv is None else argv:
        if (name := word.partition("=")[0]) in ("--di", "--replica", "--compile-only"):
            parser.error(f"{name} is for IPUs: use train_ipu.py")
    args = Config(**vars(parse_flags(parser, argv, argparse.Namespace())))
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    if args.ga and not (args.batch_size or args.resume):
        parser.error("--ga needs --batch_size")
    args.cache_dir = args.cache_dir.expanduser()
    return args


def make_step(sweep: Sweep, trainers: int) -> Callable[[Batch, float, HeadMeter], None]:
    """The function that takes one optimizer step for all heads, and counts their scores."""
    heads, optimizer, weights = sweep.heads, sweep.optimizer, sweep.loss_weights()

    def step(batch: Batch, factor: float, meter: HeadMeter) -> None:
        features, labels, indices = batch
        logits = heads(features)  # (N, heads, outputs)
        losses = heads.losses(logits, labels, compute_losses)  # (N, heads)
        optimizer.zero_grad()
        losses.backward(weights[indices])  # the gradient of the losses' weighted sum
        if trainers > 1:
            for parameter in heads.parameters():
                assert parameter.grad is not None
                dist.all_reduce(parameter.grad)
        for group in optimizer.param_groups:
            group["lr"] = factor  # each head's own rate is in its weights
        optimizer.step()
        meter.add(logits, labels, losses)

    return step


def augmented(run: Run, extract: Extractor, epoch: int, shares: list[Tensor]) -> Iterator[Batch]:
    """For each of this rank's shards of a batch, the features of fresh crops, chunk by chunk."""
    chunks = [shard.split(extract.chunk) if len(shard) else () for shard in shares]
    keys = ([(epoch, index) for index in part.tolist()] for parts in chunks for part in parts)
    loaded = extract.load(run.crops, keys)
    nothing = torch.zeros(0, feature_width(run.args, run.backbone), device=extract.device)
    for shard, parts in zip(shares, chunks):
        features, labels = [nothing], [shard[:0]]
        for _ in parts:
            images, part_labels, problems = next(loaded)
            for problem in filter(None, problems):
                run.skip(problem)
            features.append(extract(images))
            labels.append(part_labels)
        good = torch.cat(labels) != BAD
        yield torch.cat(features)[good], torch.cat(labels)[good].to(extract.device), shard[good]


def train(
    run: Run, extract: Extractor, cached: FeatureSet | None, val: FeatureSet | None
) -> tuple[dict[str, Tensor], dict[str, Any], float]:
    """Take the run's remaining steps. Return the chosen head, its choice, and images a second.

    Only rank 0 has the cached features. With --augment the other ranks train beside it.
    """
    args = run.args
    trainers = run.world_size if args.augment else 1
    sweep = Sweep(run, extract.device, create_optimizer)
    take_step = make_step(sweep, trainers)

    throughput = Throughput(extract.device)
    with sweep.keeping_chosen_curves(), Sigterm() as sigterm:
        for epoch, steps in run.epochs():
            indices = run.batches(epoch, steps)
            if args.augment:
                shards = [batch[run.rank :: trainers] for batch in indices]
                batches = augmented(run, extract, epoch, shards)
            else:
                assert cached
                batches = cached.batches(indices)
            meter = sweep.new_meter(steps.start)

            throughput.start()
            for step, whole in zip(run.progress(epoch, steps, meter.lowest_loss), indices):
                factor = rate_factor(step, run.total_steps, args.global_batch_size)
                take_step(next(batches), factor, meter)
                throughput.step(len(whole))
                if any_trainer(sigterm.received, trainers):
                    break
            throughput.stop()

            if trainers > 1:
                dist.all_reduce(meter.sums)
            if run.rank == 0:
                assert cached and val
                end_epoch(sweep, cached, val, step + 1, meter, throughput.lap())
            if any_trainer(sigterm.received, trainers):  # this also waits until rank 0 has saved
                run.stop(step + 1)
    return sweep.head, sweep.choice, throughput.overall()


def end_epoch(
    sweep: Sweep, cached: FeatureSet, val: FeatureSet, step: int, meter: HeadMeter, speed: float
) -> None:
    """Choose the best head so far, check it, save, and log. SIGTERM also ends an epoch, early."""
    run = sweep.run
    best = sweep.choose(cached)
    train_scores, val_scores = meter.scores(), sweep.heads.validate(val)
    run.check_loss(step, train_scores[best].loss + val_scores[best].loss)
    sweep.save(step, meter)
    if run.is_due_a_row(step):
        sweep.log_epoch(step, speed, train_scores, val_scores)


def any_trainer(vote: bool, trainers: int) -> bool:
    """Whether any training rank says yes. Signals reach them at different times."""
    if trainers == 1:
        return vote
    tally = torch.tensor(int(vote))
    dist.all_reduce(tally)
    return bool(tally)


def report_rates(run: Run, chosen_lr: float, held_out: list[list[Any]]) -> None:
    if not held_out:
        return
    rates = rates_to_try(run)
    run.say("--lr      on images held out of the training set, with label smoothing")
    for rate, row in zip(rates, held_out):
        mark = "  <- chosen" if rate == chosen_lr else ""
        run.say(f"{rate:<8g}  {Scores(*row).describe(len(run.classes))}{mark}")
    if chosen_lr in (rates[0], rates[-1]):
        run.say(
            "warning: the best learning rate is at the edge of the table; try an --lr beyond it"
        )


def prepare(run: Run, device: torch.device) -> Extractor:
    """Find the backbone, take its settings unless a checkpoint has fixed them, and begin."""
    args = run.args
    extract = Extractor(args, device)
    if not run.checkpoint.get("features"):
        vars(args).update(extract.published_flags())
    if not args.evaluate and args.lr is None and not hold_out(run.train.labels, 0).any():
        raise UsageError("no class has an image to spare for choosing a learning rate; give --lr")
    steps_per_epoch = 0 if args.evaluate else math.ceil(len(run.train) / args.global_batch_size)
    run.begin(extract.describe(), steps_per_epoch)
    run.callback(extract.close)
    return extract


def probe(run: Run, device: torch.device) -> dict[str, Any]:
    """Extract, train and score. Only rank 0 has a result."""
    args = run.args
    with short_errors(ValueError):
        extract = prepare(run, device)
        run.announce(device.type)
        cached = None if args.evaluate else extract.features(run, run.train)
        val = extract.features(run, run.val)
    extraction = extract.throughput.overall()
    if extraction:
        run.say(f"extracted {extraction:,.1f} images/s")

    head, speed = run.first_head(), 0.0
    if not args.evaluate and (args.augment or run.rank == 0):
        head, choice, speed = train(run, extract, cached, val)
    if val is None:
        return {}

    results = {"extraction_images_per_second": extraction or None}
    if cached:
        report_rates(run, **choice)
        results["chosen_lr"] = choice["chosen_lr"]
        results["knn_top1"] = knn_top1(cached, val, last_class_token(args, run.backbone))
        run.say(f"k-NN: top-1 {results['knn_top1']:.2f}%")
    meter = score(head, val, run.classes)
    return run.finish(meter, speed, **results)


@contextmanager
def connected(rank: int, world_size: int, device: torch.device) -> Iterator[None]:
    """Join the other ranks, if there are any."""
    if world_size == 1:
        yield
        return
    backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
    with naming_lost_peers(rank):
        # The others may wait long for rank 0: for the cache's lock, or while it validates.
        dist.init_process_group(backend, timeout=timedelta(hours=12))
        yield
    dist.destroy_process_group()  # not after an error: NCCL would wait for peers that wait for us


@safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    args = parse_args(argv)
    launcher = os.environ if "LOCAL_RANK" in os.environ else {}
    rank, world_size = int(launcher.get("RANK", 0)), int(launcher.get("WORLD_SIZE", 1))
    with short_errors(OSError, FloatingPointError):
        device = choose_device(args.device, int(launcher.get("LOCAL_RANK", 0)))
        tune(device)
        if args.num_workers is None:
            args.num_workers = choose_workers(device, int(launcher.get("LOCAL_WORLD_SIZE", 1)))
        with connected(rank, world_size, device):
            with short_errors(ValueError):
                run = Run(args, open_safely, rank, world_size, broadcast)
            with run:
                args.precision = agreed_precision(gather(choose_precision(args.precision, device)))
                return probe(run, device)


if __name__ == "__main__":
    main()
