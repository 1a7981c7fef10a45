"""The linear probe on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python export_backbone.py facebook/dinov2-small backbone.pth    # on current PyTorch
  python train_ipu.py --data_path DIR --pretrained_weights backbone.pth --replica 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py ...

This is the original's protocol, train.py's --augment: fresh crops pass the frozen backbone in
every step. It trains at one learning rate, and keeps no cache of features.
"""

from __future__ import annotations

import math
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.meters import ScoreMeter, Throughput  # copy common/ with this folder

from dino_backbone import Backbone, describe
from dino_checkpoint import require
from dino_flags import CACHE, Config, build_parser, preprocessing_from
from dino_head import MOMENTUM, ClassMeter, rate_factor
from dino_instances import Instances
from dino_run import Run
from image_folder import BAD, PictureDataset, outlast_sigterm
from plumbing import (
    DamagedFileError,
    Sigterm,
    UsageError,
    at_least,
    flag_group,
    parse_flags,
    read_tensors,
    safe_printing,
    short_errors,
)

with suppress(ImportError):  # Instances says what is missing
    import poptorch

CPU = torch.device("cpu")


class IpuConfig(Config):
    di: int
    replica: int
    compile_only: bool


def parse_args(argv: Sequence[str] | None = None) -> IpuConfig:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "IPU (here --lr is 0.001, --batch_size 4 and --ga 8 unless given)")
    flag("--di", at_least(1), 1, "device iterations: optimizer steps per call")
    flag("--replica", at_least(1), 1, "data-parallel copies of the model")
    precision = "the backbone's number format; auto is fp16"
    flag("--precision", str, "auto", precision, choices=["auto", "fp32", "fp16"])
    flag("--cache_dir", Path, CACHE, "folder that keeps compiled programs")
    flag("--compile-only", bool, False, "compile into --cache_dir and stop; needs no IPU")
    parser.set_defaults(lr=0.001, batch_size=4, ga=8, num_workers=8, augment=True)
    args = IpuConfig(**vars(parse_flags(parser, argv, Namespace())))
    if not (args.pretrained_weights or args.resume):
        parser.error("--pretrained_weights must name a file that export_backbone.py wrote")
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    args.precision = "fp32" if args.precision == "fp32" else "fp16"
    return args


def read_plain(path: Path) -> dict[str, Any]:
    try:
        return read_tensors(path)
    except DamagedFileError as error:
        raise UsageError(f"{path} is damaged, or needs export_backbone.py first") from error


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
        """`real` is each image's weight in the loss, and 0 for padding."""
        with torch.no_grad():
            features = self.backbone(images)
        logits = self.head(features.detach().float())
        if labels is None or real is None:
            return logits
        losses = -F.log_softmax(logits, dim=1).gather(1, labels.long().unsqueeze(1)).squeeze(1)
        return logits, poptorch.identity_loss(losses * real, reduction="mean")


def own_places(instances: Instances, count: int, training: bool) -> Tensor:
    """(steps, images): this instance's shard of `count` images, padded to whole calls."""
    args = instances.args
    size = args.batch_size * args.replica * (args.ga if training else 1)  # of a step, over all
    padded = math.ceil(count / (size * args.di)) * size * args.di
    shards = torch.arange(padded).view(-1, instances.count, size // instances.count)
    return shards[:, instances.index]


def calls(
    run: Run, instances: Instances, dataset: PictureDataset, keys: list[Any], training: bool
) -> Iterator[tuple[Tensor, Tensor]]:
    """This instance's input and labels, in the fixed shape. Padding and skips are labelled BAD."""
    args = instances.args
    places = own_places(instances, len(keys), training)
    loader = poptorch.DataLoader(
        instances.options(training),
        dataset,
        batch_size=args.batch_size,
        sampler=[keys[place] for place in places.flatten().clamp(max=len(keys) - 1).tolist()],
        num_workers=args.num_workers,
        persistent_workers=False,
        worker_init_fn=outlast_sigterm,
        auto_distributed_partitioning=False,  # the places above are the partition
    )
    for own, (images, labels, problems) in zip(places.split(args.di), loader):
        for problem in filter(None, problems):
            run.skip(problem)
        labels[own.flatten() >= len(keys)] = BAD
        images = preprocessing_from(vars(args)).normalise(images).contiguous()
        yield images.half() if args.precision == "fp16" else images, labels


def validate(run: Run, instances: Instances, executor: Any) -> ClassMeter:
    dataset = PictureDataset(run.val, preprocessing_from(vars(run.args)).val_transform())
    batches = calls(run, instances, dataset, list(range(len(dataset))), training=False)
    places = own_places(instances, len(dataset), training=False).split(instances.args.di)
    meter = ClassMeter(CPU, run.classes)
    for indices, (images, labels) in zip(places, batches):
        real = labels != BAD
        meter.add(executor(images)[real], labels[real], indices=indices.flatten()[real])
    executor.detachFromDevice()  # training needs the same IPUs
    meter.merge(instances.gather)
    return meter


def prepare(run: Run, instances: Instances) -> Probe:
    args = instances.args
    if args.timm_model:
        raise UsageError("this head's backbone is timm's, which only train.py runs")
    weights = read_plain(Path(args.pretrained_weights).expanduser())
    if not all(isinstance(value, Tensor) for value in weights.values()):
        raise ValueError(f"{args.pretrained_weights} needs export_backbone.py first")
    weights = {name: value.float() for name, value in weights.items() if name != "mask_token"}
    # An epoch's last step is padded. With --di, the steps beyond its last whole call are left out.
    steps = 0 if args.evaluate else math.ceil(len(run.train) / args.global_batch_size) // args.di
    if not (steps or args.evaluate):
        raise ValueError(f"an epoch is shorter than --di {args.di} steps; lower it or --batch_size")
    if args.max_steps:  # a call cannot stop halfway
        args.max_steps = math.ceil(args.max_steps / args.di) * args.di
    run.begin(describe(weights), steps * args.di)
    if args.resume:
        require(run.checkpoint["progress"], ("optimizer", "train_sums"))
        run.skipped.update(run.checkpoint["progress"].get("skipped", []))
    return Probe(Backbone(weights, args), run.first_head(), half=args.precision == "fp16")


def build_trainer(run: Run, probe: Probe, options: Any) -> tuple[Any, Any]:
    optimizer = poptorch.optim.SGD(probe.head.parameters(), lr=run.args.lr, momentum=MOMENTUM)
    if run.args.resume:
        optimizer.load_state_dict(run.checkpoint["progress"]["optimizer"])
    return poptorch.trainingModel(probe.train(), options, optimizer), optimizer


def compile_both(run: Run, instances: Instances, probe: Probe, scorer: Any) -> None:
    args = instances.args
    rows = args.batch_size * args.di * args.replica // instances.count
    dtype = probe.backbone.vit.cls_token.dtype
    images = torch.zeros(rows * args.ga, 3, args.image_size, args.image_size, dtype=dtype)
    scorer.compile(images[:rows])
    executor, _ = build_trainer(run, probe, instances.options(training=True))
    executor.compile(images, torch.zeros(len(images), dtype=torch.int64), torch.ones(len(images)))
    run.say(f"compiled into {args.cache_dir}")


def mean_loss(meter: ScoreMeter) -> float:
    return meter.scores().loss


def train(
    run: Run, instances: Instances, probe: Probe, scorer: Any
) -> tuple[ClassMeter | None, float]:
    """Take the run's remaining steps. Return the last validation's meter and images a second."""
    args, size = instances.args, run.args.global_batch_size
    executor, optimizer = build_trainer(run, probe, instances.options(training=True))
    class_weights = torch.ones(len(run.classes))
    class_weights[run.train.labels] = run.image_weights()

    scores, throughput = None, Throughput(CPU)
    with Sigterm() as sigterm:
        for epoch, steps in run.epochs():
            indices = torch.cat(list(run.batches(epoch, steps)))
            keys = [(epoch, index) for index in indices.tolist()]
            batches = calls(run, instances, run.crops, keys, training=True)
            meter = ScoreMeter(CPU, run.sums_before(steps.start) or [0] * 4)
            throughput.start()
            for step in run.progress(epoch, steps, partial(mean_loss, meter)):
                if step % args.di:
                    continue  # the call before took this step too
                images, labels = next(batches)
                real, labels = labels != BAD, labels.clamp(min=0)
                rate = args.lr * rate_factor(step, run.total_steps, size)
                optimizer.param_groups[0]["lr"] = rate
                executor.setOptimizer(optimizer)  # or the device keeps the old learning rate
                logits, _ = executor(images, labels, real * class_weights[labels])
                meter.add(logits[real], labels[real])
                throughput.step(size * args.di)
                done = step + args.di
                if any(instances.gather(sigterm.received)):
                    break
            throughput.stop()

            meter.sums = instances.total(meter.sums)
            run.skipped.update(*instances.gather(run.skipped))
            state = {
                "optimizer": optimizer.state_dict(),
                "train_sums": meter.sums.tolist(),
                "di": args.di,
                "skipped": sorted(run.skipped),
            }
            executor.detachFromDevice()  # brings the weights back too
            run.check_loss(done, meter.scores().loss)
            if run.rank == 0:  # before validation, which may meet a bad image
                run.save(done, dict(probe.head.state_dict()), state)
            if run.is_due_a_row(done):
                scores = validate(run, instances, scorer)
                if run.rank == 0:
                    run.log_epoch(done, rate, throughput.lap(), meter.scores(), scores.scores())
            if any(instances.gather(sigterm.received)):
                run.stop(done)
    return scores, throughput.overall()


@safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Instance 0 returns what result.json holds, with `run_folder`."""
    args = parse_args(argv)
    with short_errors(ImportError, OSError, ValueError):
        instances = Instances(args)
        run = Run(args, read_plain, instances.index, instances.count, instances.broadcast)
    with run, short_errors(OSError, FloatingPointError):
        with short_errors(ValueError):
            options = instances.options(training=False)
            probe = prepare(run, instances)
        run.announce("ipu")
        scorer = poptorch.inferenceModel(probe.eval(), options)
        if args.compile_only:
            compile_both(run, instances, probe, scorer)
            return {}
        scores, speed = (None, 0.0) if args.evaluate else train(run, instances, probe, scorer)
        scores = scores or validate(run, instances, scorer)
        run.skipped.update(*instances.gather(run.skipped))
        return run.finish(scores, speed) if run.rank == 0 else {}


if __name__ == "__main__":
    main()
