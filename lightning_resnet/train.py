"""Train a ResNet with a modern recipe, in Lightning. resnet_module.py holds the step.

python train.py --config cifar10
python train.py --data imagenet --imagenet-data-path DIR --replicas 2
python train.py --evaluate runs/lightning_resnet/1/last.ckpt
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint, TQDMProgressBar, WeightAveraging
from pytorch_lightning.plugins import MixedPrecision
from torch.optim.swa_utils import get_ema_multi_avg_fn

from resnet_callbacks import EndTogether, Mixing, SettleGradientOrder
from resnet_checkpoint import SafeCheckpointIO
from resnet_datamodule import DataModule
from resnet_flags import (
    at_least,
    build_parser,
    flag_group,
    parse_with_preset,
    settle_batch,
    short_errors,
)
from resnet_machine import choose_device, choose_precision, choose_workers, tune
from resnet_module import Classifier
from resnet_report import Report
from resnet_run import Run

IPU_FLAGS = ("--device-iterations", "--pipeline-splits", "--loss-scaling", "--initial-loss-scaling")
OLD_PRECISIONS = {"16.16": "fp16", "16.32": "fp16", "32.32": "fp32"}
# Advice that does not fit: the script chooses its workers and guards its folders itself.
NEEDLESS_WARNINGS = (
    ".*does not have many workers",
    "Consider setting `persistent_workers=True`",
    "Checkpoint directory .* exists and is not empty",
    "The dirpath has changed",
    "The number of training batches .* is smaller than the logging interval",
    ".* available but not used",
    "Detected call of `lr_scheduler.step",  # when fp16's scaler skips the first step
    ".*LeafSpec.* is deprecated",  # between Lightning and PyTorch
)


def parse_args(argv: Sequence[str] | None = None) -> Namespace:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "machine")
    flag("--num-nodes", at_least(1), 1, "machines, each with --replicas processes")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    precisions = ["auto", "fp32", "bf16", "fp16", *OLD_PRECISIONS]
    flag("--precision", str, "auto", "16.16 and 16.32 both mean fp16", choices=precisions)
    flag("--compile", bool, False, "use torch.compile")
    parser.set_defaults(device_iterations=1)
    for word in sys.argv[1:] if argv is None else argv:
        if (name := word.partition("=")[0]) in IPU_FLAGS:
            parser.error(f"{name} is for IPUs: use train_ipu.py")
    return parse_with_preset(parser, argv)


def fit_to_machine(args: Namespace) -> int:
    """Settle the flags that depend on the machine and the launcher. Return this process's rank."""
    variables = os.environ
    if "TORCHELASTIC_RUN_ID" in variables:  # under torchrun, the launcher decides
        args.replicas = int(variables["LOCAL_WORLD_SIZE"])
        args.num_nodes = int(variables["WORLD_SIZE"]) // args.replicas
    device = choose_device(args.device, args.replicas - 1)
    tune(device)
    args.device = device.type
    args.precision = choose_precision(OLD_PRECISIONS.get(args.precision, args.precision), device)
    if args.dataloader_worker is None:
        args.dataloader_worker = choose_workers(device, args.replicas)
    settle_batch(args, args.replicas * args.num_nodes)
    # The folder is claimed before there is a Trainer to ask.
    node, local = (int(variables.get(name, 0)) for name in ("NODE_RANK", "LOCAL_RANK"))
    rank = (
        int(variables.get("RANK", variables.get("SLURM_PROCID", 0))) or node * args.replicas + local
    )
    if rank >= args.replicas * args.num_nodes:
        raise ValueError(
            f"the launcher started rank {rank}; --replicas and --num-nodes must match it"
        )
    return rank


def build_trainer(run: Run, report: Report) -> pl.Trainer:
    args, path = run.args, run.checkpoint_path
    callbacks: list[pl.Callback] = [report, SettleGradientOrder(), EndTogether()]
    callbacks.append(
        ModelCheckpoint(
            path.parent, path.stem, save_on_train_epoch_end=True, enable_version_counter=False
        )
    )
    if args.mixup_alpha or args.cutmix_alpha:
        callbacks.append(Mixing(args, len(run.data.classes)))
    if args.ema_decay and not args.evaluate:
        callbacks.append(WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(args.ema_decay)))
    if sys.stdout.isatty():
        callbacks.append(TQDMProgressBar())

    plugins: list[Any] = [SafeCheckpointIO()]
    if args.precision == "fp16":  # as a plug-in, since the Trainer's flag refuses it on a CPU
        plugins.append(MixedPrecision("16-mixed", args.device, torch.amp.GradScaler(args.device)))
    return pl.Trainer(
        accelerator=args.device,
        devices=args.replicas,
        num_nodes=args.num_nodes,
        strategy="ddp" if args.replicas * args.num_nodes > 1 else "auto",
        precision="bf16-mixed" if args.precision == "bf16" else None,
        plugins=plugins,
        callbacks=callbacks,
        logger=run.loggers(),
        max_epochs=args.epoch,
        accumulate_grad_batches=args.gradient_accumulation,
        limit_val_batches=None if args.validation_mode == "during" else 0,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,
        reload_dataloaders_every_n_epochs=1,
        log_every_n_steps=min(50, run.module.hparams["steps_per_epoch"]),
        enable_progress_bar=sys.stdout.isatty(),
        enable_model_summary=False,
    )


def main(argv: Sequence[str] | None = None) -> None:
    args = parse_args(argv)
    with short_errors(ValueError):
        rank = fit_to_machine(args)
    if argv is not None and args.replicas > 1:
        sys.argv = [__file__, *argv]  # Lightning starts the other replicas with this command
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)

    with Run(args, rank) as run, short_errors(OSError, FloatingPointError):
        run.announce(args.replicas * args.num_nodes)
        module: Classifier = run.module
        datamodule, report = DataModule(run.data), Report(run)
        module.model.to(memory_format=torch.channels_last)
        if args.compile:
            module.model.compile()
        trainer = build_trainer(run, report)
        if not args.evaluate:
            trainer.fit(module, datamodule, ckpt_path=run.checkpoint_path if args.resume else None)
        if run.data.val_count and not module.val_scores:
            trainer.limit_val_batches = 1.0
            trainer.validate(module, datamodule, verbose=False)

        skipped = [run.data.skipped] * trainer.world_size
        if dist.is_initialized():
            dist.all_gather_object(skipped, run.data.skipped)
        run.finish(module.val_scores, report.speed, len(set().union(*skipped)))
    # Lightning leaves gloo running, which can abort the exit.
    if dist.is_initialized():  # not after an error: NCCL would wait for peers that wait for us
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
