"""The linear probe on Graphcore IPUs. Not run on IPU hardware: it is tested against a stand-in.

  python export_backbone.py facebook/dinov2-small backbone.pth    # on current PyTorch
  python train_ipu.py --data_path DIR --pretrained_weights backbone.pth --replica 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py ...

This is the original's protocol, train.py's --augment: fresh crops pass the frozen backbone in
every step. It trains at one rate, and keeps no cache of features.
"""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import ScoreMeter, Throughput, progress  # copy common/ with this folder

from dino_backbone import Backbone, describe
from dino_flags import CACHE, at_least, build_parser, flag_group, short_errors
from dino_head import MOMENTUM, ClassMeter, rate_factor
from dino_instances import Instances
from dino_run import Run
from image_folder import BAD, PictureDataset, normalise, train_transform, val_transform

with suppress(ImportError):  # Instances says what is missing
    import poptorch

CPU = torch.device("cpu")


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "IPU (here --lr is 0.001, --batch_size 4 and --ga 8 unless given)")
    flag("--di", at_least(1), 1, "device iterations: optimizer steps per call")
    flag("--replica", at_least(1), 1, "data-parallel copies of the model")
    flag("--precision", str, "auto", "auto is fp16", choices=["auto", "fp32", "fp16"])
    flag("--cache_dir", Path, CACHE, "keeps compiled programs")
    flag("--compile-only", bool, False, "fill that cache and stop; needs no IPU")
    parser.set_defaults(lr=0.001, batch_size=4, ga=8, num_workers=8, augment=True)
    args = parser.parse_args(argv)
    if not args.pretrained_weights:
        parser.error("--pretrained_weights must name a file that export_backbone.py wrote")
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    args.precision = "fp32" if args.precision == "fp32" else "fp16"
    if args.max_steps:  # a call cannot stop halfway
        args.max_steps = math.ceil(args.max_steps / args.di) * args.di
    return args


def read_plain(path: Path) -> dict[str, Any]:
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except OSError:
        raise
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{path} is damaged, or needs export_backbone.py first") from error


class Probe(nn.Module):
    """The frozen backbone, the head and the loss, which an IPU needs inside `forward`."""

    def __init__(self, backbone: Backbone, head: dict[str, Tensor], half: bool) -> None:
        super().__init__()
        for block in backbone.vit.blocks:
            block.attn.fused_attn = False  # an IPU has matmul and softmax, but no fused attention
        self.backbone = backbone.half() if half else backbone
        outputs, inputs = head["weight"].shape
        self.head = nn.Linear(inputs, outputs)  # it stays float32
        self.head.load_state_dict(head)

    def forward(
        self, images: Tensor, labels: Tensor | None = None, real: Tensor | None = None
    ) -> Any:
        with torch.no_grad():
            features = self.backbone(images)
        logits = self.head(features.detach().float())
        if labels is None or real is None:
            return logits
        losses = -F.log_softmax(logits, dim=1).gather(1, labels.long().unsqueeze(1)).squeeze(1)
        return logits, poptorch.identity_loss(losses * real, reduction="mean")


def calls(
    run: Run, instances: Instances, dataset: PictureDataset, keys: list[Any], training: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """This instance's input and labels, in the fixed shape. Padding and skips are labelled BAD."""
    args = run.args
    size = args.batch_size * args.replica * (args.ga if training else 1)  # of a step, over all
    places = torch.arange(len(keys) + -len(keys) % (size * args.di))
    places = places.view(-1, instances.count, size // instances.count)[:, instances.index]
    loader = poptorch.DataLoader(
        instances.options(training),
        dataset,
        batch_size=args.batch_size,
        sampler=[keys[place] for place in places.flatten().clamp(max=len(keys) - 1).tolist()],
        num_workers=args.num_workers,
        persistent_workers=False,
        auto_distributed_partitioning=False,  # the places above are the partition
    )
    for own, (images, labels, problems) in zip(places.split(args.di), loader):
        for problem in filter(None, problems):
            run.skip(problem)
        labels[own.flatten() >= len(keys)] = BAD
        images = normalise(images).contiguous()
        yield images.half() if args.precision == "fp16" else images, labels


def validate(run: Run, instances: Instances, executor: Any) -> ClassMeter:
    dataset = PictureDataset(run.val, val_transform(run.args.image_size, bicubic=True))
    meter = ClassMeter(CPU, run.classes)
    for images, labels in calls(run, instances, dataset, list(range(len(dataset))), training=False):
        meter.add(executor(images)[labels != BAD], labels[labels != BAD])
    executor.detachFromDevice()  # training needs the same IPUs
    meter.sums, meter.counts = instances.total(meter.sums), instances.total(meter.counts)
    return meter


def prepare(run: Run, instances: Instances) -> Probe:
    args = run.args
    weights = read_plain(Path(args.pretrained_weights).expanduser())
    if not all(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"{args.pretrained_weights} needs export_backbone.py first")
    weights = {name: value.float() for name, value in weights.items() if name != "mask_token"}
    # An epoch's last step is padded. With --di, the steps beyond its last whole call are left out.
    steps = 0 if args.evaluate else math.ceil(len(run.train) / args.global_batch_size) // args.di
    if not (steps or args.evaluate):
        raise ValueError(f"an epoch is shorter than --di {args.di} steps; lower it or --batch_size")
    run.begin(describe(weights), steps * args.di)
    run.checkpoint = instances.gather(run.checkpoint)[0]
    if args.resume and "ipu_state" not in run.checkpoint["progress"]["optimizer"]:
        raise ValueError("cannot --resume: momentum does not move to or from an IPU")
    if args.resume and run.checkpoint["progress"]["di"] != args.di:
        raise ValueError(f"cannot --resume: the run had --di {run.checkpoint['progress']['di']}")
    return Probe(Backbone(weights, args), run.first_head(), half=args.precision == "fp16")


def build_trainer(run: Run, probe: Probe, options: Any) -> tuple[Any, Any]:
    optimizer = poptorch.optim.SGD(probe.head.parameters(), lr=run.args.lr, momentum=MOMENTUM)
    if run.args.resume:
        optimizer.load_state_dict(run.checkpoint["progress"]["optimizer"])
    return poptorch.trainingModel(probe.train(), options, optimizer), optimizer


def compile_both(run: Run, instances: Instances, probe: Probe, scorer: Any) -> None:
    args = run.args
    rows = args.batch_size * args.di * args.replica // instances.count
    dtype = probe.backbone.vit.cls_token.dtype
    images = torch.zeros(rows * args.ga, 3, args.image_size, args.image_size, dtype=dtype)
    scorer.compile(images[:rows])
    executor, _ = build_trainer(run, probe, instances.options(training=True))
    executor.compile(images, torch.zeros(len(images), dtype=torch.int64), torch.ones(len(images)))
    run.say(f"compiled into {args.cache_dir}")


def train(
    run: Run, instances: Instances, probe: Probe, scorer: Any
) -> tuple[ClassMeter | None, float]:
    """Take the run's remaining steps. Return the last validation's meter and images a second."""
    args, size = run.args, run.args.global_batch_size
    executor, optimizer = build_trainer(run, probe, instances.options(training=True))
    dataset = PictureDataset(run.train, train_transform(args.image_size), args.seed)

    scores, throughput = None, Throughput(CPU)
    for epoch, steps in run.epochs():
        done = steps.start % run.steps_per_epoch
        indices = run.order(epoch)[done * size : (done + len(steps)) * size].tolist()
        batches = calls(
            run, instances, dataset, [(epoch, index) for index in indices], training=True
        )
        carries = done and run.rank == 0
        meter = ScoreMeter(CPU, run.checkpoint["progress"]["train_sums"] if carries else [0] * 4)
        title, every = f"epoch {epoch}/{args.epochs}", args.print_freq
        shown = progress(
            steps, title, run.steps_per_epoch, done=done, show=run.rank == 0, every=every
        )
        throughput.start()
        for step in shown:
            if step % args.di:
                continue  # the call before took this step too
            images, labels = next(batches)
            real = labels != BAD
            rate = optimizer.param_groups[0]["lr"] = args.lr * rate_factor(
                step, run.total_steps, size
            )
            executor.setOptimizer(optimizer)  # or the device keeps the old rate
            logits, _ = executor(images, labels.clamp(min=0), real.float())
            meter.add(logits[real], labels[real])
            throughput.step(size * args.di)
        throughput.stop()

        meter.sums = instances.total(meter.sums)
        state = {
            "optimizer": optimizer.state_dict(),
            "train_sums": meter.sums.tolist(),
            "di": args.di,
        }
        executor.detachFromDevice()  # brings the weights back too
        scores = validate(run, instances, scorer)
        if run.rank == 0:
            run.log_epoch(steps.stop, rate, throughput.lap(), meter.scores(), scores.scores())
            run.save(steps.stop, dict(probe.head.state_dict()), state)
    return scores, throughput.overall()


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(ImportError, OSError, ValueError):
        instances = Instances(args)
        args.global_batch_size = args.batch_size * args.ga * args.replica  # --di only adds steps
        run = Run(args, read_plain, instances.index, instances.count)
    with run, short_errors(OSError, FloatingPointError):
        with short_errors(ValueError):
            probe = prepare(run, instances)
        run.announce("ipu")
        scorer = poptorch.inferenceModel(probe.eval(), instances.options(training=False))
        if args.compile_only:
            compile_both(run, instances, probe, scorer)
            return
        scores, speed = (None, 0.0) if args.evaluate else train(run, instances, probe, scorer)
        scores = scores or validate(run, instances, scorer)
        run.skipped.update(*instances.gather(run.skipped))
        if run.rank == 0:
            run.finish(scores, speed)


if __name__ == "__main__":
    main()
