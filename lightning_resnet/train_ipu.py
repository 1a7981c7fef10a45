"""Train a ResNet on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python train_ipu.py --config cifar10 --replicas 4 --precision 16.16 --loss-scaling 128
  poprun --num-instances 2 --num-replicas 4 --ipus-per-replica 2 \\
      python train_ipu.py --config cifar10 --pipeline-splits layer3 --gradient-accumulation 4

It needs Lightning 1.9.5, the last release of its line with IPUStrategy. So it has a LightningModule
of its own: edit its data, model, loss and optimizer here. It cannot resume a run, but
train.py --evaluate scores the checkpoint that it writes.
"""

from __future__ import annotations

import argparse
import logging
import math
import random
import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, default_collate
from torchvision import transforms as T

from common.accuracy import Scorecard, ScoreMeter, Scores, score_batch
from common.locking import atomic_write, run_folder
from common.meters import Log, code_digest, say

import images
import parsing
from builtin_data import Cifar, Noise
from images import ImageFiles
from model import MODELS, ScaledResNet
from parsing import UsageError, amount, count, fraction, path, positive, whole
from resnet_optim import OPTIMIZERS, optimizer_options, parameter_groups, rate_factor

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

EXAMPLE = "lightning_resnet"
MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
VAL_FRACTION = 0.2  # held out for validation, if there is no val/ folder
# The flags that train.py needs, to rebuild the model
SAVED = [
    "data", "image_size", "val_resize_size", "model", "norm_type", "norm_num_groups", "stem",
    "width", "micro_batch_size", "global_batch_size",
]  # fmt: skip


def build_parser() -> ArgumentParser:
    parser = ArgumentParser(
        usage="%(prog)s [flags]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("as in train.py").add_argument
    add("--config", help="a preset of presets.yaml, or a YAML file; flags override it")
    add(
        "--data",
        choices=["cifar10", "imagenet", "synthetic", "generated"],
        default="cifar10",
        help="the kind of data; imagenet is any image folder",
    )
    add("--imagenet-data-path", type=path, help="the image folder")
    add("--data-dir", type=path, default="~/.torch/datasets", help="folder to keep CIFAR-10 in")
    add("--dataloader-worker", type=whole, default=8, help="data loader processes")
    add("--image-size", type=count, help="height and width of the model's input, in pixels")
    add("--model", choices=MODELS, default="resnet18", help="the architecture")
    add(
        "--norm-type",
        choices=["batch", "group", "none"],
        default="batch",
        help="the kind of normalisation layer",
    )
    add(
        "--norm-num-groups",
        type=count,
        default=32,
        help="groups of GroupNorm, for --norm-type group",
    )
    add("--stem", choices=["standard", "small", "pooled"], help="the form of the first layers")
    add("--width", type=count, default=64, help="channels of the first stage; 16 or more")
    add(
        "--micro-batch-size",
        "--batch-size",
        type=count,
        default=32,
        help="images in one forward pass of one replica",
    )
    add("--gradient-accumulation", type=count, help="micro-batches per optimizer step")
    add("--global-batch-size", type=count, help="images per optimizer step, over all replicas")
    add(
        "--optimizer",
        choices=OPTIMIZERS,
        default="sgd",
        help="the optimizer; sgd_combined keeps its momentum and its gradient in one tensor",
    )
    add("--lr", type=amount, default=0.01, help="peak learning rate, for the global batch")
    add("--momentum", type=amount, help="momentum of SGD and RMSprop")
    add(
        "--weight-decay", type=amount, default=1e-4, help="weight decay, except on biases and norms"
    )
    add("--optimizer-eps", type=amount, default=1e-8, help="epsilon of AdamW and RMSprop")
    add("--rmsprop-decay", type=fraction, default=0.99, help="decay of RMSprop's mean square")
    add("--epoch", "--epochs", type=count, default=10, help="passes over the data")
    add(
        "--lr-schedule",
        choices=["step", "cosine", "exponential"],
        help="how the learning rate falls",
    )
    add(
        "--lr-decay",
        type=fraction,
        default=0.5,
        help="what the step and exponential schedules multiply the learning rate by, each time",
    )
    add(
        "--lr-epoch-decay",
        type=amount,
        nargs="+",
        default=[],
        help="epochs at which the step schedule lowers the learning rate",
    )
    add("--warmup-epoch", type=amount, default=0.0, help="epochs of linear warm-up")
    add(
        "--lr-scheduler-freq",
        type=amount,
        default=0.0,
        help="how many times per epoch the schedule lowers the learning rate; 0 is at every step",
    )
    add(
        "--label-smoothing",
        type=fraction,
        default=0.0,
        help="fraction of each label's probability to spread evenly over all classes",
    )
    add("--mixup-alpha", type=amount, default=0.0, help="strength of mixup, which blends images")
    add(
        "--validation-mode",
        choices=["none", "during", "after"],
        default="during",
        help="validate never, after each epoch, or once at the end",
    )
    add("--output", type=path, help=f"the run folder; by default runs/{EXAMPLE}/<n>")
    add("--checkpoint-output-dir", type=path, help="checkpoint folder; by default the run folder")
    add("--wandb", action="store_true", help="also log to Weights & Biases")
    add("--seed", type=whole, default=0, help="for the weights, the order and the augmentation")

    add = parser.add_argument_group("for IPUs").add_argument
    add("--replicas", type=count, default=1, help="data-parallel replicas, unless poprun sets them")
    add(
        "--precision",
        choices=["16.16", "16.32", "32.32"],
        default="16.32",
        help="bits of the inputs, then bits of the weights",
    )
    add("--device-iterations", type=count, default=1, help="optimizer steps per call to the IPUs")
    add(
        "--pipeline-splits",
        nargs="+",
        default=[],
        help="layers at which the pipeline moves to the next IPU, such as layer3/0",
    )
    add(
        "--loss-scaling",
        type=positive,
        default=1.0,
        help="multiply the loss by this, so that small gradients survive in float16",
    )
    add(
        "--initial-loss-scaling",
        type=positive,
        help="start with this loss scale, and double it during the run up to --loss-scaling",
    )
    return parser


def parse_args(argv: list[str]) -> Namespace:
    """Flags override --config, and some defaults follow from other flags."""
    parser = build_parser()
    config = parser.parse_args(argv).config
    argv = [*parsing.config_arguments(parser, config), *argv] if config else argv
    args = parser.parse_args(argv)
    if args.data == "imagenet" and not args.imagenet_data_path:
        raise UsageError("name the folder of images with --imagenet-data-path DIR")
    if (args.initial_loss_scaling or 0) > args.loss_scaling:
        raise UsageError("--initial-loss-scaling must not be above --loss-scaling")
    if poptorch is None or not poptorch.ipuHardwareIsAvailable():
        raise UsageError("this needs IPUs, Graphcore's Poplar SDK and requirements-ipu.txt")

    data = "imagenet" if args.imagenet_data_path else args.data
    size = args.image_size or (32 if data == "cifar10" else 224)
    replicas = popdist.getNumTotalReplicas() if popdist.isPopdistEnvSet() else args.replicas
    at_once = args.micro_batch_size * replicas
    passes = args.gradient_accumulation or max(1, (args.global_batch_size or 0) // at_once)
    if not args.gradient_accumulation and args.global_batch_size not in (None, at_once * passes):
        raise UsageError(f"--global-batch-size must be a multiple of {at_once}")
    if passes < (needed := 2 * len(args.pipeline_splits) + 1):
        raise UsageError(f"these --pipeline-splits need --gradient-accumulation {needed} or more")
    parser.set_defaults(
        image_size=size,
        val_resize_size=round(size * 256 / 224) if data == "imagenet" else size,
        stem="small" if size <= 64 else "standard",
        momentum=0.9 if args.optimizer.startswith("sgd") else 0.0,
        lr_schedule="step" if args.lr_epoch_decay else "cosine",
    )
    batch = {"gradient_accumulation": passes, "global_batch_size": at_once * passes}
    return Namespace(**{**vars(parser.parse_args(argv)), **batch, "data": data})


def create_datasets(args: Namespace) -> tuple[Any, Any, list[str]]:
    """Two Datasets of (PIL image, label), for training and validation, and the class names."""
    size, flip, centre = args.image_size, T.RandomHorizontalFlip(), validation_transform(args)
    if args.data == "imagenet":
        held_out = 0 if args.validation_mode == "none" else VAL_FRACTION
        files, val_files = images.list_for_training(args.imagenet_data_path, held_out, say)
        augment = T.Compose([images.RandomCrop(size, (0.08, 1)), T.Resize((size, size)), flip])
        return ImageFiles(files, augment), ImageFiles(val_files, centre), files.classes
    if args.data == "cifar10":
        augment = T.Compose([T.RandomCrop(32, 4, padding_mode="reflect"), T.Resize(size), flip])
        cifar = Cifar(args.data_dir, True, augment)
        return cifar, Cifar(args.data_dir, False, centre), cifar.classes
    noise = partial(Noise, size=size, repeat=args.data == "synthetic", transform=centre)
    return noise(20 * args.global_batch_size), noise(100), noise(1).classes


def validation_transform(args: Namespace) -> T.Compose:
    return T.Compose([T.Resize(args.val_resize_size), T.CenterCrop(args.image_size)])


def create_model(args: Namespace, num_classes: int) -> nn.Module:
    norm = args.norm_type, args.norm_num_groups
    return ScaledResNet(args.model, num_classes, *norm, args.stem, args.width)


def create_optimizer(model: nn.Module, args: Namespace) -> Any:
    name, scale = args.optimizer, loss_scale(args, 0)
    options: dict[str, Any] = {**optimizer_options(args), "loss_scaling": scale}
    if name.startswith("sgd"):
        kind, options["use_combined_accum"] = poptorch.optim.SGD, name == "sgd_combined"
        if name == "sgd_combined":
            options["velocity_scaling"] = scale
    elif name == "adamw":
        kind = poptorch.optim.AdamW
    else:
        kind, options["use_tf_variant"] = poptorch.optim.RMSprop, name == "rmsprop_tf"
    return kind(parameter_groups(model, args.weight_decay), **options)


def compute_loss(logits: Tensor, targets: Tensor, args: Namespace) -> Tensor:
    """`targets` are probabilities (N, classes). PopTorch's cross-entropy has no smoothing."""
    logs, smoothing = F.log_softmax(logits, dim=1), args.label_smoothing
    losses = -(1 - smoothing) * (targets * logs).sum(1) - smoothing * logs.mean(1)
    return poptorch.identity_loss(losses, reduction="mean")


def loss_scale(args: Namespace, share_done: float) -> float:
    """Double from the initial scale to the final one, at equal intervals of the run."""
    first = args.initial_loss_scaling or args.loss_scaling
    stretches = math.ceil(math.log2(args.loss_scaling / first)) + 1
    return min(args.loss_scaling, first * 2 ** int(share_done * stretches))


def to_input(image: Any) -> Tensor:
    return T.functional.normalize(T.functional.to_tensor(image), MEAN, STD)


def collate(args: Namespace, classes: int, mixup: float, items: list[Any]) -> list[Tensor]:
    """Build a batch on the host: images in the input's dtype, and targets as probabilities."""
    pixels, labels = default_collate([(to_input(image), label) for image, label in items])
    targets = F.one_hot(labels, classes).float()
    if mixup:
        weight = random.betavariate(mixup, mixup)
        pixels, targets = (each.lerp(each.roll(1, 0), weight) for each in (pixels, targets))
    return [pixels.half() if args.precision.startswith("16") else pixels, targets]


def ipu_options(args: Namespace, training: bool) -> Any:
    stages = len(args.pipeline_splits) + 1
    if popdist.isPopdistEnvSet():
        options = popdist.poptorch.Options(ipus_per_replica=stages)  # has its replicas set
    else:
        options = poptorch.Options().replicationFactor(args.replicas).autoRoundNumIPUs(True)
    # Inference has no gradient accumulation, so device iterations must fill its pipeline.
    options.deviceIterations(max(args.device_iterations, 1 if training else stages))
    options.Training.gradientAccumulation(args.gradient_accumulation if training else 1)
    options.randomSeed(args.seed)
    options.enableExecutableCaching(str(path(f"~/.cache/vision-recipes/{EXAMPLE}")))
    if training and args.precision == "16.16":  # round-to-nearest would drop small updates
        options.Precision.enableStochasticRounding(True)
    return options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch


class Instances:
    """poprun's host processes. The IPUs average the gradients; Horovod shares everything else."""

    def __init__(self) -> None:
        self.index, self.count = 0, 1
        if popdist.isPopdistEnvSet():
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def gather(self, value: Any) -> list[Any]:
        # By default Horovod names the call after the value's type, and hangs if the types differ.
        return self.hvd.allgather_object(value, name="gather") if self.count > 1 else [value]

    def share_weights(self, module: nn.Module) -> None:
        if self.count > 1:
            self.hvd.broadcast_parameters(module.state_dict(), root_rank=0)


class IpuClassifier(pl.LightningModule):
    """A step is traced once for the IPU, so it can have no side effects. `Host` does the rest.

    One of Lightning's steps is one call of the compiled model, which covers the accumulation,
    the replicas and the device iterations.
    """

    def __init__(self, args: Namespace, num_classes: int) -> None:
        super().__init__()
        self.args, self.model = args, create_model(args, num_classes)
        if args.precision == "16.16":
            self.model.half()
        elif args.precision == "16.32":
            # Convolutions and norms cast their weights to the input's type. Linear layers do not.
            for linear in self.model.modules():
                if isinstance(linear, nn.Linear):
                    linear.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        layers = dict(self.model.named_modules())
        for stage, name in enumerate(args.pipeline_splits, 1):
            if (layer := layers.pop(name.replace("/", "."), None)) is None:
                raise UsageError(f"--pipeline-splits: {name} is not a layer, or is given twice")
            poptorch.BeginBlock(layer, ipu_id=stage)

    def training_step(self, batch: Any, batch_idx: Any) -> dict[str, Tensor]:
        pixels, targets = batch
        logits = self.model(pixels).float()
        return {"loss": compute_loss(logits, targets, self.args), "logits": logits}

    def validation_step(self, batch: Any, batch_idx: Any) -> Tensor:
        return self.model(batch[0])

    def configure_optimizers(self) -> Any:
        return create_optimizer(self.model, self.args)


class Host(pl.Callback):
    """The work that runs on the host: loading data, the schedule, the metrics and saving.

    It shards the data and gathers the metrics itself, since IPUStrategy does not support poprun.
    """

    def __init__(self, args: Namespace, job: Instances, log: Log, checkpoint: Path) -> None:
        self.args, self.job, self.run_log, self.checkpoint = args, job, log, checkpoint
        self.train_set, self.val_set, self.classes = create_datasets(args)
        call = args.global_batch_size * args.device_iterations
        if call > len(self.train_set):
            raise UsageError(
                f"one call to the IPUs takes {call:,} images, more than there are; "
                "lower --batch-size"
            )
        self.step, self.steps_per_epoch = 0, len(self.train_set) // call * args.device_iterations
        self.scorecard: Scorecard | None = None
        self.seen = ""  # digests of the training files, whose copies are never scored
        if isinstance(self.train_set, ImageFiles) and len(self.train_set) <= images.MAX_HASHED:
            self.seen = " ".join(images.file_digests(self.train_set.split.paths()))
        if isinstance(self.val_set, ImageFiles):
            unseen = images.without_seen(self.val_set.split, self.seen, [])
            self.val_set = ImageFiles(unseen, self.val_set.transform)
        if len(self.val_set) == 0 and args.validation_mode != "none":
            raise UsageError("every validation image is also a training image")

    def loader(self, options: Any, training: bool) -> Any:
        """Shapes are fixed at compile time, so the last validation call is padded with repeats."""
        args, job, size = self.args, self.job, len(self.val_set)
        call = args.micro_batch_size * options.replication_factor * options.device_iterations
        padded = range(math.ceil(size / (call * job.count)) * call * job.count)
        self.val_order = [place % size for place in padded[job.index :: job.count]]
        shuffled: Any = DistributedSampler(
            self.train_set, job.count, job.index, seed=args.seed, drop_last=True
        )
        return poptorch.DataLoader(
            options,
            self.train_set if training else self.val_set,
            args.micro_batch_size,
            sampler=shuffled if training else self.val_order,
            collate_fn=partial(collate, args, len(self.classes), args.mixup_alpha * training),
            num_workers=args.dataloader_worker,
            auto_distributed_partitioning=False,
        )

    def on_train_epoch_start(self, *_: Any) -> None:
        self.meter, self.scorecard = ScoreMeter("cpu"), None
        self.run_log.throughput.start()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """IPUStrategy sends the optimizer, with its learning rate and scale, after this hook."""
        args, optimizer = self.args, trainer.optimizers[0]
        total = args.epoch * self.steps_per_epoch
        optimizer.loss_scaling = loss_scale(args, self.step / total)
        factor = rate_factor(args, self.step, self.steps_per_epoch, total)
        for group in optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
            if args.optimizer == "sgd_combined":
                group["velocity_scaling"] = optimizer.loss_scaling

    def on_train_batch_end(self, trainer: Any, _: Any, outputs: Any, batch: Any, *__: Any) -> None:
        self.meter.add(outputs["logits"], batch[1], outputs["loss"].mean() * len(batch[1]))
        self.step += self.args.device_iterations
        self.run_log.throughput.step(self.args.global_batch_size * self.args.device_iterations)
        if self.step % self.steps_per_epoch == 0:
            self.run_log.throughput.stop()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.rows: list[Any] = []
        self.job.share_weights(module)  # each instance has its own BatchNorm statistics
        for executor in trainer.strategy.poptorch_models.values() if self.job.count > 1 else []:
            if executor.isCompiled() and executor.isAttachedToDevice():
                executor.copyWeightsToDevice()

    def on_validation_batch_end(self, _: Any, __: Any, logits: Any, batch: Any, *___: Any) -> None:
        indices = self.val_order[len(self.rows) : len(self.rows) + len(logits)]
        self.rows += score_batch(indices, logits, batch[1].argmax(1))

    def on_validation_end(self, *_: Any) -> None:
        by_image = {row.image: row for part in self.job.gather(self.rows) for row in part}
        self.scorecard = Scorecard(self.classes, by_image.values())  # each image once

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        args, log, rate = self.args, self.run_log, trainer.optimizers[0].param_groups[0]["lr"]
        train = Scores.from_sums(*map(sum, zip(*self.job.gather(self.meter.sums.tolist()))))
        if not math.isfinite(train.loss + (self.scorecard.scores.loss if self.scorecard else 0)):
            raise UsageError("the loss is not finite; lower --lr or --loss-scaling")
        epoch, is_mixed = trainer.current_epoch + 1, bool(args.mixup_alpha)
        log.add_epoch(epoch, args.epoch, self.step, rate, train, self.scorecard, is_mixed)
        content = self.describe(module)  # all instances read their IPUs together
        if self.job.index == 0:
            with atomic_write(self.checkpoint) as file:
                torch.save(content, file)
            log.write_metrics()

    def describe(self, module: Any) -> dict[str, Any]:
        """The checkpoint, in checkpoint.py's format. It has no optimizer, so it cannot resume."""
        args = self.args
        plain = create_model(args, len(self.classes)).eval()  # in float32, without PopTorch's types
        plain.load_state_dict(module.model.state_dict())
        image = validation_transform(args)(images.drawn_image())
        fingerprint = {"image": T.functional.pil_to_tensor(image), "is_drawn": True}
        settings = {name: getattr(args, name) for name in SAVED}
        view = {"image_size": args.image_size, "resize": args.val_resize_size}
        held_out = 0 if args.validation_mode == "none" else VAL_FRACTION
        return {
            "example": EXAMPLE,
            "format_version": 4,
            "pytorch-lightning_version": pl.__version__,
            "classes": self.classes,
            "step": self.step,
            "state_dict": plain.state_dict(prefix="model."),
            "settings": settings,
            "hyper_parameters": {"classes": self.classes, **settings},
            "preprocessing": {**view, "interpolation": "bilinear", "mean": MEAN, "std": STD},
            "fingerprint": {**fingerprint, "logits": plain(to_input(image)[None]).detach()},
            "seen_digests": self.seen,
            "unhashed": [] if self.seen else [(len(self.train_set), held_out)],
        }


def train(args: Namespace, job: Instances, host: Host) -> None:
    training, inference = ipu_options(args, training=True), ipu_options(args, training=False)
    torch.manual_seed(args.seed)  # for the first weights
    module = IpuClassifier(args, len(host.classes))
    job.share_weights(module)
    pl.seed_everything(args.seed + job.index)  # for the augmentation and mixup
    strategy = pl.strategies.IPUStrategy  # type: ignore[attr-defined]
    trainer = pl.Trainer(
        accelerator="ipu",
        devices=1,  # ipu_options sets the number of IPUs
        strategy=strategy(training_opts=training, inference_opts=inference),
        plugins=[LightningEnvironment()],  # poprun launches, not SLURM
        callbacks=[host],
        max_epochs=args.epoch,
        check_val_every_n_epoch=args.epoch if args.validation_mode == "after" else 1,
        num_sanity_val_steps=0,
        inference_mode=False,  # Horovod's thread cannot write to an inference tensor
        default_root_dir=host.checkpoint.parent,  # under SLURM, it loads any hpc_ckpt_* in there
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=job.index == 0 and sys.stdout.isatty(),
        enable_model_summary=False,
    )
    loader = host.loader(training, training=True)
    val_loader = None if args.validation_mode == "none" else host.loader(inference, training=False)
    trainer.fit(module, loader, val_loader)
    if trainer.interrupted:  # Lightning 1.9 swallows Ctrl-C
        raise KeyboardInterrupt


@parsing.short_errors()
def main(argv: list[str] | None = None) -> dict[str, Any]:
    args, runs = parse_args(sys.argv[1:] if argv is None else argv), Path("runs", EXAMPLE)
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    job, folder, checkpoint_dir = Instances(), None, args.checkpoint_output_dir
    with ExitStack() as stack, redirect_stdout(sys.stdout if job.index == 0 else None):
        if job.index == 0:
            folder = stack.enter_context(run_folder(args.output, runs, "*.ckpt", resume=False))
            if checkpoint_dir and checkpoint_dir.resolve() != folder.resolve():
                stack.enter_context(run_folder(checkpoint_dir, runs, "*.ckpt", resume=False))
        log = Log(EXAMPLE, folder, {**vars(args), "device": "ipu"}, code_digest(HERE), "cpu")
        host = Host(
            args, job, stack.enter_context(log), (checkpoint_dir or folder or runs) / "last.ckpt"
        )
        say(
            f"device ipu, precision {args.precision}, processes {job.count}\n"
            f"{args.model}: epochs {args.epoch}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n{len(host.train_set):,} training and "
            f"{len(host.val_set):,} validation images in {len(host.classes)} classes"
        )
        train(args, job, host)
        files = host.val_set.split.paths() if isinstance(host.val_set, ImageFiles) else []
        details = {"model": args.model, "step": host.step}
        return log.finish(host.scorecard, host.checkpoint, details, [f.absolute() for f in files])


if __name__ == "__main__":
    main()
