"""Judge a frozen DINO or DINOv2 backbone on an image folder, by a linear head and by k-NN.

  python train.py --data_path DIR
  python train.py --data_path DIR --pretrained_weights dino_deitsmall16_pretrain.pth
  torchrun --standalone --nproc-per-node 2 train.py --data_path DIR --augment --lr 0.001

Each picture goes through the backbone once, and its features are kept for later runs.
"""

from __future__ import annotations

import math
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.distributed as dist
from torch import Tensor

from common.meters import ScoreMeter, Scores, Throughput, progress  # copy common/ with this folder

from dino_backbone import feature_width, last_class_token
from dino_extract import Extractor, gather, naming_lost_peers
from dino_flags import CACHE, build_parser, flag_group, short_errors
from dino_head import (
    MOMENTUM,
    RATES,
    FeatureSet,
    Heads,
    best_rate,
    hold_out,
    knn_top1,
    rate_factor,
    score,
    upload,
)
from dino_machine import choose_device, choose_precision, choose_workers, tune
from dino_run import Run
from dino_weights import open_safely
from image_folder import BAD, PictureDataset, train_transform

Batch = tuple[Tensor, Tensor, Tensor]  # features, labels, and the pictures' indices


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "features")
    flag("--cache_dir", Path, CACHE, "keeps the features")
    flag("--augment", bool, False, "the original's protocol: fresh crops through the backbone")
    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to work", choices=["auto", "cpu", "cuda", "mps"])
    flag("--precision", str, "auto", "of the backbone", choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "use torch.compile")
    for word in sys.argv[1:] if argv is None else argv:
        if (name := word.partition("=")[0]) in ("--di", "--replica", "--compile-only"):
            parser.error(f"{name} is for IPUs: use train_ipu.py")
    args = parser.parse_args(argv)
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    if args.ga and not args.batch_size:
        parser.error("--ga needs --batch_size")
    args.cache_dir = args.cache_dir.expanduser()
    return args


def augmented(run: Run, extract: Extractor, epoch: int, shares: list[Tensor]) -> Iterator[Batch]:
    """For each share, the features of fresh crops. They pass the backbone a chunk at a time."""
    dataset = PictureDataset(run.train, train_transform(run.args.image_size), run.args.seed)
    chunks = [share.split(extract.chunk) if len(share) else () for share in shares]
    keys = ([(epoch, index) for index in part.tolist()] for parts in chunks for part in parts)
    loaded = extract.load(dataset, keys)
    nothing = torch.zeros(0, feature_width(run.args, run.backbone), device=extract.device)
    for share, parts in zip(shares, chunks):
        features, labels = [nothing], [share[:0]]
        for _ in parts:
            images, part_labels, problems = next(loaded)
            for problem in filter(None, problems):
                run.skip(problem)
            features.append(extract(images))
            labels.append(part_labels)
        good = torch.cat(labels) != BAD
        yield torch.cat(features)[good], torch.cat(labels)[good].to(extract.device), share[good]


def train(
    run: Run, extract: Extractor, cached: FeatureSet | None, val: FeatureSet | None
) -> tuple[dict[str, Tensor], dict[str, Any], float]:
    """Take the run's remaining steps. Return the chosen head, its choice, and images a second.

    Only rank 0 has the cached features. With --augment the other ranks train beside it.
    """
    args, device, size = run.args, extract.device, run.args.global_batch_size
    world_size = run.world_size if args.augment else 1
    heads = Heads(RATES if args.lr is None else [args.lr], run.first_head()).to(device)
    optimizer = torch.optim.SGD(heads.parameters(), lr=0, momentum=MOMENTUM)
    held = hold_out(run.train.labels, args.seed)
    saved = run.checkpoint.get("progress", {"choice": {}})
    if run.checkpoint:
        heads.load_state_dict(saved["heads"])
        optimizer.load_state_dict(saved["optimizer"])
    head, choice, throughput = run.first_head(), saved["choice"], Throughput(device)

    for epoch, steps in run.epochs():
        done = steps.start % run.steps_per_epoch
        batches = run.order(epoch).split(size)[done : done + len(steps)]
        shares = [batch[run.rank :: world_size] for batch in batches]
        source = augmented(run, extract, epoch, shares)
        if cached and not args.augment:
            source = map(cached.take, shares)
        carried = saved["train_sums"] if done and run.rank == 0 else [[0] * 4] * len(heads.rates)
        meters = [ScoreMeter(device, sums) for sums in carried]
        title, every = f"epoch {epoch}/{args.epochs}", args.print_freq if args.augment else None
        shown = progress(
            steps, title, run.steps_per_epoch, done=done, show=run.rank == 0, every=every
        )
        throughput.start()
        for step, batch, (features, labels, indices) in zip(shown, batches, source):
            factor = rate_factor(step, run.total_steps, size)
            optimizer.param_groups[0]["lr"] = factor

            logits = heads(features)
            losses = heads.losses(logits, labels)
            loss = heads.objective(losses, upload(held[indices], device))
            optimizer.zero_grad()
            # Every picture has the same weight, whatever the shares, also in a short last batch.
            (loss / min(size, len(run.train))).backward()
            if world_size > 1:
                for gradient in (heads.weight.grad, heads.bias.grad):
                    assert gradient is not None
                    dist.all_reduce(gradient)
            optimizer.step()

            for index, meter in enumerate(meters):
                meter.add(logits[:, index], labels, losses[:, index].sum())
            throughput.step(len(batch))
        throughput.stop()

        meters = [meter.total() for meter in meters] if world_size > 1 else meters
        if cached and val:  # on rank 0
            table = heads.judge(cached, held) if args.lr is None else []
            best = best_rate(table) if table else 0
            head = heads.head(best)
            choice = {"chosen_lr": heads.rates[best], "held_out": [list(row) for row in table]}
            scores = score(head, val, run.classes).scores()
            rate = factor * heads.rates[best]
            run.log_epoch(steps.stop, rate, throughput.lap(), meters[best].scores(), scores)
            state = {"heads": heads.state_dict(), "optimizer": optimizer.state_dict()}
            sums = [meter.sums.tolist() for meter in meters]
            run.save(steps.stop, head, {**state, "choice": choice, "train_sums": sums})
    return head, choice, throughput.overall()


def report_rates(run: Run, chosen_lr: float, held_out: list[list[Any]]) -> None:
    if not held_out:
        return
    run.say("--lr      on pictures held out of the training set")
    for rate, row in zip(RATES, held_out):
        run.say(f"{rate:<8g}  {Scores(*row)}{'  <- chosen' * (rate == chosen_lr)}")
    if chosen_lr in (RATES[0], RATES[-1]):
        run.say("warning: the best rate is at the edge of the table; try an --lr beyond it")


def prepare(run: Run, device: torch.device) -> Extractor:
    args = run.args
    trainers = run.world_size if args.augment else 1
    args.global_batch_size = args.batch_size * (args.ga or 1) * trainers if args.batch_size else 256
    extract = Extractor(args, device)
    if not args.evaluate and args.lr is None and not hold_out(run.train.labels, 0).any():
        raise ValueError("no class has a picture to spare for choosing a rate; give --lr")
    steps_per_epoch = 0 if args.evaluate else math.ceil(len(run.train) / args.global_batch_size)
    run.begin(extract.describe(), steps_per_epoch)
    if args.resume and run.rank == 0 and "heads" not in run.checkpoint["progress"]:
        raise ValueError("cannot --resume: momentum does not move to or from an IPU")
    return extract


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    launcher = os.environ if "LOCAL_RANK" in os.environ else {}
    rank, world_size = int(launcher.get("RANK", 0)), int(launcher.get("WORLD_SIZE", 1))
    with short_errors(OSError, ValueError):
        device = choose_device(args.device, int(launcher.get("LOCAL_RANK", 0)))
        run = Run(args, open_safely, rank, world_size)
    tune(device)
    args.precision = choose_precision(args.precision, device)
    if args.num_workers is None:
        args.num_workers = choose_workers(device, int(launcher.get("LOCAL_WORLD_SIZE", 1)))

    with run, short_errors(OSError, FloatingPointError), naming_lost_peers(rank):
        with short_errors(ValueError):
            extract = prepare(run, device)
            if world_size > 1:
                # The others may wait long for rank 0: for the cache's lock, or while it validates.
                backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
                dist.init_process_group(backend, timeout=timedelta(hours=12))
                run.checkpoint = gather(run.checkpoint)[0]
            run.announce(device.type)
            cached = None if args.evaluate else extract.features(run, run.train)
            val = extract.features(run, run.val)
        extraction = extract.throughput.overall()
        if extraction:
            run.say(f"extracted {extraction:,.1f} images/s")

        head, speed, more = run.first_head(), 0.0, {}
        if not args.evaluate and (args.augment or rank == 0):
            head, choice, speed = train(run, extract, cached, val)
        if cached and val:
            report_rates(run, **choice)
            knn = knn_top1(cached, val, last_class_token(args, run.backbone))
            run.say(f"k-NN: top-1 {knn:.2f}%")
            more = {"knn_top1": knn, "chosen_lr": choice["chosen_lr"]}
        if val:
            more["extraction_images_per_second"] = extraction or None
            run.finish(score(head, val, run.classes), speed, **more)
    if world_size > 1:  # not after an error: NCCL would wait for peers that wait for us
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
