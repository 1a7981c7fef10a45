"""train.py's job on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python train_ipu.py --config cifar10 --replicas 4 --precision 16.16 --loss-scaling 128
  poprun --num-instances 2 --num-replicas 4 --ipus-per-replica 2 \\
      python train_ipu.py --config cifar10 --pipeline-splits layer3 --gradient-accumulation 4

It needs Lightning 1.9.5, the last of its line with IPUStrategy. One of Lightning's steps is one
call of the compiled model, which covers accumulation, replicas and device iterations.
"""

from __future__ import annotations

import logging
import math
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import Tensor, nn

from common.meters import ScoreMeter  # copy common/ with this folder

from plumbing import UsageError, at_least, flag_group, safe_printing, short_errors
from resnet_checkpoint import SafeCheckpointIO
from resnet_flags import Config, build_parser, parse_with_preset, settle_batch
from resnet_instances import Instances
from resnet_ipu_data import IpuDataModule
from resnet_module import Classifier
from resnet_optim import optimizer_options, parameter_groups
from resnet_report import Report
from resnet_run import Run
from resnet_saving import SaveEachEpoch, train_and_score

with suppress(ImportError):  # Instances says what is missing
    import poptorch

PRECISIONS = {"auto": "16.32", "fp16": "16.32", "fp32": "32.32"}


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "IPU")
    precisions = ["16.16", "16.32", "32.32", *PRECISIONS]
    precision = "bits of the inputs, then of the weights; auto is 16.32"
    flag("--precision", str, "auto", precision, choices=precisions)
    flag("--device-iterations", at_least(1), 1, "optimizer steps that one call to the IPUs takes")
    flag("--pipeline-splits", str, [], "layers that begin a new IPU, such as layer3/0", nargs="+")
    scale = at_least(1, float)
    flag("--loss-scaling", scale, 1.0, "factor on the loss that keeps small gradients in float16")
    flag("--initial-loss-scaling", scale, None, "start there, and double up to --loss-scaling")
    parser.set_defaults(device="ipu", dataloader_worker=8)
    args = parse_with_preset(parser, argv)
    if args.cutmix_alpha or args.ema_decay:
        parser.error("--cutmix-alpha and --ema-decay are not for IPUs: use train.py")
    if (args.initial_loss_scaling or 1) > args.loss_scaling and not args.resume:
        parser.error("--initial-loss-scaling must not be above --loss-scaling")
    args.precision = PRECISIONS.get(args.precision, args.precision)
    return args


def loss_scale(args: Config, share_done: float) -> float:
    """Double from the initial scale to the final one, in equal stretches of the run."""
    first = args.initial_loss_scaling or args.loss_scaling
    stretches = math.ceil(math.log2(args.loss_scaling / first)) + 1
    return min(args.loss_scaling, first * 2 ** int(share_done * stretches))


def check_pipeline(args: Config) -> None:
    needed = 2 * len(args.pipeline_splits) + 1
    if args.gradient_accumulation < needed and not args.evaluate:
        raise UsageError(f"these --pipeline-splits need --gradient-accumulation {needed} or more")


class IpuClassifier(Classifier):
    args: Config
    instances: Instances

    @property
    def device(self) -> torch.device:
        """Tracing marks the module as being on the IPU, but its hooks count on the host."""
        return torch.device("cpu")

    def prepare(self, args: Config, instances: Instances) -> None:
        check_pipeline(args)
        self.args, self.instances, self.updates_per_step = args, instances, args.device_iterations
        if instances.hvd:
            instances.hvd.broadcast_parameters(self.state_dict(), root_rank=0)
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
        images, targets = batch[:2]  # probabilities, (N, classes)
        logits, smoothing = self(images).float(), self.hparams["label_smoothing"]
        logs = F.log_softmax(logits, dim=1)  # PopTorch's cross-entropy has no smoothing
        losses = -(1 - smoothing) * (targets * logs).sum(1) - smoothing * logs.mean(1)
        return {"loss": poptorch.identity_loss(losses, reduction="mean"), "logits": logits}

    def build_optimizer(self) -> torch.optim.Optimizer:
        name, scale = self.args.optimizer, loss_scale(self.args, 0)
        options: dict[str, Any] = {**optimizer_options(self.args), "loss_scaling": scale}
        if name.startswith("sgd"):
            kind, options["use_combined_accum"] = poptorch.optim.SGD, name == "sgd_combined"
            if name == "sgd_combined":
                options["velocity_scaling"] = scale
        elif name == "adamw":
            kind = poptorch.optim.AdamW
        else:
            kind, options["use_tf_variant"] = poptorch.optim.RMSprop, name == "rmsprop_tf"
        return kind(parameter_groups(self.model, self.args.weight_decay), **options)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """IPUStrategy sends the optimizer, with its learning rate and scale, after this hook."""
        optimizer: Any = self.trainer.optimizers[0]
        total_steps = self.args.epoch * self.hparams["steps_per_epoch"]
        optimizer.loss_scaling = loss_scale(self.args, self.step / total_steps)
        if self.args.optimizer == "sgd_combined":
            for group in optimizer.param_groups:
                group["velocity_scaling"] = optimizer.loss_scaling

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        super().on_train_batch_end({**outputs, "batch_loss": outputs["loss"]}, batch, batch_idx)

    def on_validation_start(self) -> None:
        """Each instance's BatchNorm statistics come from its own images. Keep instance 0's."""
        if self.instances.hvd:
            self.instances.hvd.broadcast_parameters(self.state_dict(), root_rank=0)
            for executor in self.trainer.strategy.poptorch_models.values():  # type: ignore[attr-defined]
                if executor.isCompiled() and executor.isAttachedToDevice():
                    executor.copyWeightsToDevice()

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        super().on_save_checkpoint(checkpoint)
        # PopTorch gives buffers a class of its own, which a safe load would refuse.
        weights = checkpoint["state_dict"].items()
        checkpoint["state_dict"] = {key: value.as_subclass(Tensor) for key, value in weights}

    def place(self) -> tuple[int, int]:
        return self.instances.index, self.instances.count

    def gather(self, value: Any) -> list[Any]:
        return self.instances.gather(value)

    def total(self, meter: ScoreMeter) -> ScoreMeter:
        return self.instances.total(meter)

    def save(self, path: Path) -> None:
        self.trainer.optimizers[0].state_dict()  # all instances read the device together
        if self.is_first():
            self.trainer.save_checkpoint(path)


def fit_to_machine(args: Config) -> Instances:
    """Join the instances, and write the replicas and the batch's values into `args`."""
    instances = Instances(args)
    if not args.resume:  # or `Run` takes the batch from the checkpoint
        settle_batch(args, args.replicas)
        check_pipeline(args)
    return instances


@safe_printing()
@short_errors(OSError, FloatingPointError)
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    args = parse_args(argv)
    with short_errors(ImportError, ValueError):
        instances = fit_to_machine(args)
    logging.getLogger("pytorch_lightning").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")  # the IPU steps

    with Run(args, instances.index, IpuClassifier) as run:
        run.announce(instances.count)
        module: Any = run.module
        module.prepare(args, instances)
        options = {training: instances.options(training) for training in (True, False)}
        datamodule = IpuDataModule(run, options, instances.index, instances.count)
        run.callback(datamodule.close)
        report, strategy = Report(run), pl.strategies.IPUStrategy  # type: ignore[attr-defined]
        trainer = pl.Trainer(
            accelerator="ipu",
            devices=1,  # the options decide
            strategy=strategy(training_opts=options[True], inference_opts=options[False]),
            plugins=[SafeCheckpointIO(), LightningEnvironment()],  # poprun launches, not SLURM
            callbacks=[SaveEachEpoch(run), report],
            logger=run.loggers() if run.rank == 0 else False,
            max_epochs=args.epoch,
            limit_val_batches=None if args.validation_mode == "during" else 0,
            num_sanity_val_steps=0,
            inference_mode=False,  # Horovod's thread cannot write to an inference tensor
            reload_dataloaders_every_n_epochs=1,
            log_every_n_steps=1,
            default_root_dir=os.devnull,  # under SLURM, Lightning would load any hpc_ckpt_* in it
            enable_checkpointing=False,
            enable_progress_bar=run.rank == 0 and sys.stdout.isatty(),
            enable_model_summary=False,
        )
        return train_and_score(run, trainer, datamodule, report)


if __name__ == "__main__":
    main()
