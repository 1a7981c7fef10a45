"""Train a ResNet with a modern recipe, in Lightning. resnet_module.py holds the step.

python train.py --config cifar10
python train.py --imagenet-data-path DIR --replicas 2
python train.py --evaluate runs/lightning_resnet/1/last.ckpt
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import TQDMProgressBar, WeightAveraging
from pytorch_lightning.plugins import MixedPrecision
from torch.optim.swa_utils import get_ema_multi_avg_fn

from plumbing import at_least, choose_device, flag_group, safe_printing, short_errors
from resnet_callbacks import AgreeAtStart, EndTogether, Mixing, SeedEachBatch, SettleGradientOrder
from resnet_checkpoint import SafeCheckpointIO
from resnet_cluster import as_command, find_rank, launcher_values, slurm_environment
from resnet_datamodule import DataModule
from resnet_flags import Config, build_parser, parse_with_preset, settle_batch
from resnet_machine import (
    choose_memory_format,
    choose_precision,
    choose_workers,
    has_batch_norm,
    tune,
)
from resnet_module import Classifier
from resnet_report import Report
from resnet_run import Run
from resnet_saving import SaveEachEpoch, train_and_score

IPU_FLAGS = ("--device-iterations", "--pipeline-splits", "--loss-scaling", "--initial-loss-scaling")
OLD_PRECISIONS = {"16.16": "fp16", "16.32": "fp16", "32.32": "fp32"}
# Advice that does not fit this script.
NEEDLESS_WARNINGS = (
    "Be aware that when using `ckpt_path`, callbacks",  # a version 1 file names ModelCheckpoint
    "The number of training batches .* is smaller than the logging interval",
    ".* available but not used",
    "Detected call of `lr_scheduler.step",  # when fp16's scaler skips the first step
    ".*LeafSpec.* is deprecated",  # between Lightning and PyTorch
)


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = build_parser(__doc__)
    flag = flag_group(parser, "machine")
    flag("--num-nodes", at_least(1), 1, "machines, each with --replicas processes")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    precision = "number format; auto uses mixed precision where it is faster, and 16.* is fp16"
    precisions = ["auto", "fp32", "bf16", "fp16", *OLD_PRECISIONS]
    flag("--precision", str, "auto", precision, choices=precisions)
    flag("--compile", bool, False, "compile the model with torch.compile")
    parser.set_defaults(device_iterations=1)
    for word in sys.argv[1:] if argv is None else argv:
        if (name := word.partition("=")[0]) in IPU_FLAGS:
            parser.error(f"{name} is for IPUs: use train_ipu.py")
    return parse_with_preset(parser, argv)


def build_trainer(run: Run, report: Report) -> pl.Trainer:
    args = run.args
    callbacks = [SaveEachEpoch(run), report]
    callbacks += [AgreeAtStart(run), SettleGradientOrder(), EndTogether()]  # for several ranks
    mixes = args.mixup_alpha or args.cutmix_alpha
    callbacks.append(Mixing(args, len(run.data.classes)) if mixes else SeedEachBatch(args.seed))
    if args.ema_decay and not args.evaluate:
        callbacks.append(WeightAveraging(multi_avg_fn=get_ema_multi_avg_fn(args.ema_decay)))
    if sys.stdout.isatty():
        callbacks.append(TQDMProgressBar())

    plugins: list[Any] = [SafeCheckpointIO()]
    if args.precision == "fp16":  # as a plug-in, since the Trainer's flag refuses it on a CPU
        plugins.append(MixedPrecision("16-mixed", args.device, torch.amp.GradScaler(args.device)))
    if environment := slurm_environment(args):
        plugins.append(environment)
    return pl.Trainer(
        accelerator=args.device,
        devices=args.replicas,
        num_nodes=args.num_nodes,
        strategy="ddp" if run.replicas > 1 else "auto",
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
        default_root_dir=os.devnull,  # under SLURM, Lightning would load any hpc_ckpt_* in it
        enable_checkpointing=False,  # SaveEachEpoch saves
        enable_progress_bar=sys.stdout.isatty(),
        enable_model_summary=False,
    )


def machine_values(args: Config) -> dict[str, Any]:
    """The values of the flags that depend on the machine and the launcher."""
    launched = launcher_values(args)
    device = choose_device(args.device, launched["replicas"] - 1)
    workers = args.dataloader_worker
    if workers is None:
        workers = choose_workers(device, launched["replicas"])
    return {**launched, "device": device.type, "dataloader_worker": workers}


def precision_for(args: Config, batch_norm: bool) -> str:
    name = OLD_PRECISIONS.get(args.precision, args.precision)
    return choose_precision(name, choose_device(args.device, args.replicas - 1), batch_norm)


def fit_to_machine(args: Config) -> int:
    """For a script of your own: write the machine's values into `args`, and return the rank."""
    vars(args).update(machine_values(args))
    tune(torch.device(args.device))
    args.precision = precision_for(args, args.norm_type == "batch")
    settle_batch(args, args.replicas * args.num_nodes)
    return find_rank(args)


@safe_printing()
@short_errors(OSError, FloatingPointError)
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    args = parse_args(argv)
    vars(args).update(machine_values(args))
    tune(torch.device(args.device))
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)

    with Run(args, find_rank(args), Classifier) as run, as_command(__file__, argv):
        module = run.module
        args.precision = precision_for(args, has_batch_norm(module))
        run.announce(run.replicas)
        memory_format = choose_memory_format(module, args.image_size)
        module.to(memory_format=memory_format)
        if args.compile:
            module.model.compile()
        datamodule, report = DataModule(run.data, memory_format), Report(run)
        run.callback(datamodule.teardown)  # Lightning skips it after an error
        result = train_and_score(run, build_trainer(run, report), datamodule, report)
    # Lightning leaves gloo running, which can abort the exit.
    if dist.is_initialized():  # not after an error: NCCL would wait for peers that wait for us
        dist.destroy_process_group()
    return result


if __name__ == "__main__":
    main()
