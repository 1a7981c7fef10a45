"""train.py's job on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python train_ipu.py --config cifar10 --replicas 4 --precision 16.16 --loss-scaling 128
  poprun --num-instances 2 --num-replicas 4 --ipus-per-replica 2 \\
      python train_ipu.py --config cifar10 --pipeline-splits layer3 --gradient-accumulation 4

It needs Lightning 1.9.5, the last of its line with IPUStrategy, and so has a module of its own:
edit its model, loss and optimizer here. The flags, the data and the checkpoint are train.py's.
"""

from __future__ import annotations

import io
import logging
import math
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, redirect_stdout, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import numpy as np
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from common.accuracy import Predictions, Scorecard, ScoreMeter
from common.meters import Log

import checkpoint
import plumbing
import presets
import ranks
import slurm
import start
from checkpoint import Checkpoint
from data import Batches, DataModule
from flags import Config
from image_folder import mix_seeds, to_input
from ipu_instances import Instances
from model import ScaledResNet
from plumbing import UsageError
from presets import Request
from resnet_optim import optimizer_options, parameter_groups, rate_factor

with suppress(ImportError):  # Instances says what is missing
    import poptorch

HOST = torch.device("cpu")
PRECISIONS = {"auto": "16.32", "fp16": "16.32", "fp32": "32.32"}  # bits of inputs, then weights
NOT_FOR_IPUS = ("cutmix_alpha", "ema_decay", "clip_grad", "compile", "num_nodes", "device")


def create_model(args: Config, num_classes: int) -> nn.Module:
    norm = args.norm_type, args.norm_num_groups
    return ScaledResNet(args.model, num_classes, *norm, args.stem, args.width)


def create_optimizer(model: nn.Module, args: Config) -> Any:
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


def compute_loss(logits: Tensor, targets: Tensor, args: Config) -> Tensor:
    """`targets` are probabilities (N, classes). PopTorch's cross-entropy has no smoothing."""
    logs, smoothing = F.log_softmax(logits, dim=1), args.label_smoothing
    losses = -(1 - smoothing) * (targets * logs).sum(1) - smoothing * logs.mean(1)
    return poptorch.identity_loss(losses, reduction="mean")


def loss_scale(args: Config, share_done: float) -> float:
    """Double from the initial scale to the final one, in equal stretches of the run."""
    first = args.initial_loss_scaling or args.loss_scaling
    stretches = math.ceil(math.log2(args.loss_scaling / first)) + 1
    return min(args.loss_scaling, first * 2 ** int(share_done * stretches))


class IpuClassifier(pl.LightningModule):
    """An IPU traces a step once, so the steps only compute. The callback `Host` does the rest.

    One of Lightning's steps is one call of the compiled model, which covers the accumulation,
    the replicas and the device iterations.
    """

    def __init__(self, args: Config, num_classes: int, saved: Checkpoint | None) -> None:
        super().__init__()
        self.args, self.saved = args, saved
        self.model = create_model(args, num_classes)
        if saved:
            plumbing.load_weights(self, saved.state_dict, checkpoint.MISFIT)
        if args.precision == "16.16":
            self.model.half()
        elif args.precision == "16.32":
            # Convolutions and norms cast their weights to the input's type. Linear layers do not.
            for linear in self.model.modules():
                if isinstance(linear, nn.Linear):
                    linear.register_forward_pre_hook(lambda _, inputs: inputs[0].float())
        layers = {name.replace(".", "/"): layer for name, layer in self.model.named_modules()}
        for stage, name in enumerate(args.pipeline_splits, 1):
            layer = layers.pop(name.replace(".", "/"), None)
            if layer is None:
                raise UsageError(
                    f"--pipeline-splits: {name} is no layer of {args.model}, or comes twice"
                )
            poptorch.BeginBlock(layer, ipu_id=stage)

    def training_step(self, batch: Sequence[Tensor], batch_idx: Any) -> dict[str, Tensor]:
        images, targets = batch
        logits = self.model(images).float()
        return {"loss": compute_loss(logits, targets, self.args), "logits": logits}

    def validation_step(self, batch: Sequence[Tensor], batch_idx: Any) -> Tensor:
        return self.model(batch[0])

    def configure_optimizers(self) -> Any:
        optimizer = create_optimizer(self.model, self.args)
        if self.saved:
            optimizer.load_state_dict(self.saved.optimizer_states[0])
        for group in optimizer.param_groups:
            group.setdefault("initial_lr", group["lr"])
        return optimizer


class Feed(pl.LightningDataModule):
    """Makes each call's batch ready on the host. All have one shape, which is compiled in."""

    def __init__(self, args: Config, data: DataModule, state: Checkpoint, job: Instances) -> None:
        super().__init__()
        self.args, self.data, self.state, self.job = args, data, state, job

    def train_dataloader(self) -> Batches:
        args, job, first = self.args, self.job, self.state.step
        size = args.global_batch_size * args.device_iterations // job.count
        batches = self.data.training_batches(first, size, job.index, job.count)

        def read() -> Iterator[list[Tensor]]:
            for call, batch in enumerate(batches):
                images = to_input(batch.images, HOST, args.preprocessing)
                targets = F.one_hot(batch.labels, len(self.data.classes)).float()
                if args.mixup_alpha:
                    seed = mix_seeds(args.seed, first + call * args.device_iterations, job.index)
                    weight = np.random.default_rng(seed).beta(args.mixup_alpha, args.mixup_alpha)
                    images = images.lerp(images.roll(1, 0), weight)
                    targets = targets.lerp(targets.roll(1, 0), weight)
                yield [self.as_input(images), targets]

        return Batches(len(batches), read)

    def val_dataloader(self) -> Batches:
        args, job = self.args, self.job
        options = job.options(args, training=False)
        size = args.micro_batch_size * options.replication_factor * options.device_iterations
        batches = self.data.validation_batches(size, job.index, job.count)

        def read() -> Iterator[list[Tensor]]:
            for batch in batches:
                count = len(batch.labels)
                images = torch.zeros(size, *self.data.sample.shape[1:])
                if count:
                    images[:count] = to_input(batch.images, HOST, args.preprocessing)
                padded = [F.pad(each, (0, size - count), value=-1) for each in batch[1:]]
                yield [self.as_input(images), *padded]

        return Batches(len(batches), read)

    def as_input(self, images: Tensor) -> Tensor:
        return (images.half() if self.args.precision.startswith("16") else images).contiguous()


class Host(pl.Callback):
    """The schedule, the counting and the saving. IPUStrategy knows nothing of the instances."""

    def __init__(self, feed: Feed, log: Log, sigterm: ranks.Sigterm) -> None:
        self.args, self.data, self.state, self.job = feed.args, feed.data, feed.state, feed.job
        self.run_log, self.sigterm = log, sigterm
        self.scorecard: Scorecard | None = None
        self.unsaved = False  # whether `state` is ahead of the file

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self.sigterm.listen()
        self.meter = ScoreMeter(HOST, self.state.train_sums if self.job.index == 0 else None)
        self.scorecard = None
        self.run_log.throughput.start()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        """IPUStrategy sends the optimizer, with its learning rate and scale, after this hook."""
        args, step, optimizer = self.args, self.state.step, trainer.optimizers[0]
        steps_per_epoch = self.data.steps_per_epoch
        optimizer.loss_scaling = loss_scale(args, step / (args.epoch * steps_per_epoch))
        for group in optimizer.param_groups:
            group["lr"] = group["initial_lr"] * rate_factor(args, step, steps_per_epoch)
            if args.optimizer == "sgd_combined":
                group["velocity_scaling"] = optimizer.loss_scaling
        self.state.rate = optimizer.param_groups[0]["lr"]

    def on_train_batch_end(
        self, trainer: Any, module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        args, state, targets = self.args, self.state, batch[1]
        self.meter.add(outputs["logits"], targets, outputs["loss"].mean() * len(targets))
        state.step += args.device_iterations
        self.run_log.throughput.step(args.global_batch_size * args.device_iterations)
        votes, losses = zip(*self.job.gather((self.sigterm.received, self.meter.scores().loss)))
        plumbing.check_finite(sum(losses), state.step)
        trainer.should_stop = state.step >= start.last_step(args, self.data)
        if any(votes) or trainer.should_stop or state.step % self.data.steps_per_epoch == 0:
            self.run_log.throughput.stop()
            self.agree_on_state(trainer, module)
        if any(votes):
            self.stop()

    def on_validation_start(self, trainer: Any, module: Any) -> None:
        self.sigterm.listen()
        self.predictions = Predictions(self.data.classes, HOST)
        if self.job.count > 1:  # each instance's BatchNorm statistics come from its own images
            self.job.share_weights(module)
            for executor in trainer.strategy.poptorch_models.values():
                if executor.isCompiled() and executor.isAttachedToDevice():
                    executor.copyWeightsToDevice()

    def on_validation_batch_end(  # type: ignore[override]
        self, trainer: Any, module: Any, logits: Tensor, batch: Any, *_: Any
    ) -> None:
        _images, labels, indices = batch
        real = labels >= 0
        self.predictions.add(indices[real], logits[real], labels[real])
        if any(self.job.gather(self.sigterm.received)):
            self.stop()

    def on_validation_end(self, *_: Any) -> None:
        self.scorecard = self.predictions.scorecard(self.job.gather)

    def on_train_epoch_end(self, *_: Any) -> None:
        self.unsaved = False  # for now: weights that fail their validation are not kept
        start.add_row(self.run_log, self.state, self.args, self.data, self.scorecard)
        self.write_checkpoint()

    def on_exception(self, *_: Any) -> None:
        if self.unsaved:  # a failed validation must not cost the epoch
            self.write_checkpoint()

    def stop(self) -> None:
        self.on_exception()
        self.job.gather(None)  # a launcher may end the others when one ends, so wait for the save
        ranks.exit_after_saving(self.state.step)

    def agree_on_state(self, trainer: Any, module: Any) -> None:
        """All instances read the device together. A run that has diverged stops here, unsaved."""
        state, optimizer = self.state, trainer.optimizers[0]
        state.train_sums = np.sum(self.job.gather(self.meter.sums.tolist()), axis=0).tolist()
        state.skipped = tuple(self.data.skipped(self.job.gather))
        state.optimizer_states = [optimizer.state_dict()]
        state.optimizer_class = type(optimizer).__name__
        # PopTorch gives buffers a class of its own, which a safe load would refuse.
        weights = module.state_dict().items()
        state.state_dict = {key: value.as_subclass(Tensor) for key, value in weights}
        plumbing.check_finite(0.0, state.step, module)
        self.unsaved = True

    def write_checkpoint(self) -> None:
        """With the keys that resnet_module's `Classifier.load_from_checkpoint` needs."""
        self.unsaved, self.state.log = False, self.run_log.state()
        if self.job.index == 0:
            sizes = {"classes": self.data.classes, "steps_per_epoch": self.data.steps_per_epoch}
            content = {
                **self.state.own_keys(),
                **vars(self.state),
                "hyper_parameters": {**sizes, **self.state.settings},
                "pytorch-lightning_version": pl.__version__,
            }
            checkpoint.write(content, start.checkpoint_path(self.args))
            self.run_log.write_metrics()


def build_trainer(host: Host, **options: Any) -> pl.Trainer:
    training, inference = (host.job.options(host.args, each) for each in (True, False))
    strategy = pl.strategies.IPUStrategy  # type: ignore[attr-defined]
    return pl.Trainer(
        accelerator="ipu",
        devices=1,  # the options decide
        strategy=strategy(training_opts=training, inference_opts=inference),
        plugins=[LightningEnvironment()],  # poprun launches, not SLURM
        callbacks=[host],
        logger=False,
        num_sanity_val_steps=0,
        inference_mode=False,  # Horovod's thread cannot write to an inference tensor
        reload_dataloaders_every_n_epochs=1,
        default_root_dir=os.devnull,  # under SLURM, Lightning would load any hpc_ckpt_* in it
        enable_checkpointing=False,
        enable_progress_bar=sys.stdout.isatty(),
        enable_model_summary=False,
        **options,
    )


def fit(module: IpuClassifier, feed: Feed, host: Host) -> None:
    """Take the run's remaining steps."""
    args, data, state = feed.args, feed.data, feed.state
    each_epoch = args.validation_mode == "during"
    if start.row_is_missing(host.run_log, state, args, data):
        if each_epoch:
            validate(module, feed, host)
        start.add_row(host.run_log, state, args, data, host.scorecard)
    if state.step < start.last_step(args, data):
        epochs = args.epoch - state.step // data.steps_per_epoch
        trainer = build_trainer(
            host, max_epochs=epochs, limit_val_batches=None if each_epoch else 0
        )
        trainer.fit(module, datamodule=feed)
        pass_on_ctrl_c(trainer)


def validate(module: IpuClassifier, feed: Feed, host: Host) -> None:
    trainer = build_trainer(host)
    trainer.validate(module, datamodule=feed, verbose=False)
    pass_on_ctrl_c(trainer)


def pass_on_ctrl_c(trainer: pl.Trainer) -> None:
    if trainer.interrupted:  # Lightning 1.9 swallows it
        raise KeyboardInterrupt


def for_ipus(args: Config) -> Config:
    needed = 2 * len(args.pipeline_splits) + 1
    if args.gradient_accumulation < needed and not args.evaluate:
        raise UsageError(f"these --pipeline-splits need --gradient-accumulation {needed} or more")
    if (args.initial_loss_scaling or 1) > args.loss_scaling:
        raise UsageError("--initial-loss-scaling must not be above --loss-scaling")
    if args.precision == "bf16":
        raise UsageError("--precision bf16 is not for IPUs: choose 16.16, 16.32 or 32.32")
    return replace(args, precision=PRECISIONS.get(args.precision, args.precision))


def run(request: Request, job: Instances) -> dict[str, Any]:
    with ExitStack() as stack:
        folder = stack.enter_context(start.claimed(request.flags())) if job.index == 0 else {}
        settled = {"replicas": job.replicas, "device": "ipu", **job.gather(folder)[0]}
        args, saved = start.configure(request, settled)
        args = for_ipus(args)
        workers = 8 if args.dataloader_worker is None else args.dataloader_worker
        data = stack.enter_context(closing(DataModule(args, HOST, workers)))
        torch.manual_seed(args.seed)
        module = IpuClassifier(args, len(data.classes), saved)
        job.share_weights(module)
        if saved and args.resume and (result := start.result_if_finished(args, saved, data)):
            return result
        state = start.current_state(args, request, saved, data)

        start.announce(args, data, state, job.count)
        log = start.open_log(args, data, state, request, job.index)
        sigterm, feed = stack.enter_context(ranks.Sigterm()), Feed(args, data, state, job)
        host = Host(feed, log, sigterm)
        if not args.evaluate:
            stack.enter_context(slurm.requeueing(sigterm, job.index))
            stack.enter_context(log)
            fit(module, feed, host)
        if args.validates and not host.scorecard:
            validate(module, feed, host)
        details = {"skipped_pictures": len(data.skipped(job.gather))}
        return start.finish(log, state, args, data, host.scorecard, details)


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    request = presets.parse(__doc__, argv)
    asked = Config(**request.flags())
    for name in NOT_FOR_IPUS:
        if getattr(asked, name) != getattr(Config, name):
            raise UsageError(f"--{name.replace('_', '-')} is not for IPUs: use train.py")
    job = Instances(asked.replicas)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    with redirect_stdout(sys.stdout if job.index == 0 else io.StringIO()):
        return run(request, job)


if __name__ == "__main__":
    main()
