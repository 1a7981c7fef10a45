"""Train a ResNet with a modern recipe, in Lightning.

  python train.py --config cifar10
  python train.py --data DIR --replicas 2 --label-smoothing 0.1 --ema-decay 0.99
  python train.py --evaluate runs/lightning_resnet/1/last.ckpt

The seams, the functions that you edit to make this example yours, stand at the top of
resnet_module.py (model, optimizer, loss, metrics) and of data.py (datasets, augmentation).
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import TQDMProgressBar
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.utilities.exceptions import SIGTERMException
from torch import nn

from common.accuracy import Scorecard
from common.meters import Log, code_digest, say

import checkpoint
import cluster
import harness
import plumbing
import presets
import ranks
import slurm
import start
from callbacks import Repeatable, Saving, Stoppable, Timing, ema
from checkpoint import Checkpoint
from cluster import Place
from data import DataModule
from flags import IPU_FLAGS, Config
from image_files import Preprocessing
from plumbing import UsageError
from presets import Request
from resnet_module import Classifier, extra_metrics

ORIGINAL_PRECISIONS = {"16.16": "fp16", "16.32": "fp16", "32.32": "fp32"}
NEEDLESS_WARNINGS = (  # advice that does not fit this script
    "Be aware that when using `ckpt_path`, callbacks",
    "The number of training batches .* is smaller than the logging interval",
    "Found .* in eval mode at the start of training",  # a frozen layer
    ".* available but not used",
    "Detected call of `lr_scheduler.step",  # when fp16's scaler skips the first step
    ".*LeafSpec.* is deprecated",  # between Lightning and PyTorch
)


def build_trainer(
    args: Config, place: Place, callbacks: list[pl.Callback], **options: Any
) -> pl.Trainer:
    plugins: list[Any] = [place.environment, checkpoint.SafeCheckpointIO()]
    if args.precision == "fp16":  # as a plug-in, since the Trainer's flag refuses it on a CPU
        plugins.append(MixedPrecision("16-mixed", args.device, torch.amp.GradScaler(args.device)))
    terminal = sys.stdout.isatty()
    return pl.Trainer(
        accelerator=args.device,
        devices=args.replicas,
        num_nodes=args.num_nodes,
        strategy="ddp" if ranks.world_size() > 1 else "auto",
        precision="bf16-mixed" if args.precision == "bf16" else None,
        plugins=plugins,
        callbacks=[*callbacks, TQDMProgressBar()] if terminal else callbacks,
        max_epochs=args.epoch,
        accumulate_grad_batches=args.gradient_accumulation,
        gradient_clip_val=args.clip_grad,
        num_sanity_val_steps=0,
        use_distributed_sampler=False,  # the DataModule shards the batches
        reload_dataloaders_every_n_epochs=1,
        default_root_dir=os.devnull,  # under SLURM, Lightning would load any hpc_ckpt_* in it
        enable_checkpointing=False,  # the callback Saving does that
        enable_progress_bar=terminal,
        enable_model_summary=False,
        **options,
    )


def fit(
    module: Classifier, data: DataModule, state: Checkpoint, log: Log, args: Config, place: Place
) -> Scorecard | None:
    """Take the run's remaining steps, and return the last scores."""
    each_epoch, logger = args.validation_mode == "during", CSVLogger(args.output, "csv")
    with ranks.Sigterm() as sigterm, slurm.requeueing(sigterm, ranks.rank()), true_exit_status():
        if start.row_is_missing(log, state, args, data):
            scorecard = validate(module, data, args, place, sigterm, logger) if each_epoch else None
            start.add_row(log, state, args, data, scorecard)

        if state.step < start.last_step(args, data):
            callbacks = [
                Repeatable(args.seed, data.sample),
                Saving(args, data, state, log, sigterm),
                Timing(args, state, log),
            ]
            if args.ema_decay:  # first, so that a step's update is in before anything saves
                callbacks.insert(0, ema(args))
            trainer = build_trainer(
                args,
                place,
                callbacks,
                logger=logger,
                log_every_n_steps=min(50, data.steps_per_epoch),
                limit_val_batches=None if each_epoch else 0,
            )
            resumed = start.checkpoint_path(args) if args.resume else None
            trainer.fit(module, datamodule=data, ckpt_path=resumed)

        if args.validates and not module.scorecard:
            validate(module, data, args, place, sigterm, logger)
    return module.scorecard


def validate(
    module: Classifier,
    data: DataModule,
    args: Config,
    place: Place,
    sigterm: ranks.Sigterm,
    logger: CSVLogger | bool = False,
) -> Scorecard | None:
    """Score every validation image once, outside of training."""
    trainer = build_trainer(args, place, [Stoppable(sigterm)], logger=logger, inference_mode=False)
    trainer.validate(module, datamodule=data, verbose=False)
    return module.scorecard


@contextmanager
def true_exit_status() -> Iterator[None]:
    """Lightning ends with status 1 after Ctrl-C, and with 0 after a SIGTERM as it starts up."""
    try:
        yield
    except SIGTERMException:
        raise SystemExit(ranks.SIGTERM_STATUS) from None
    except SystemExit as ended:
        if isinstance(ended.__context__, KeyboardInterrupt):
            raise ended.__context__ from None
        raise


def build_module(
    args: Config, classes: list[str], steps: int, saved: Checkpoint | None
) -> Classifier:
    torch.manual_seed(args.seed)
    module = Classifier(classes, steps, **plumbing.values_of(args))
    if saved:
        plumbing.load_weights(module, saved.state_dict, checkpoint.MISFIT)
    return module


def fit_to_machine(module: Classifier, args: Config, data: DataModule) -> Config:
    """Lay the model out for the device, and settle the precision."""
    module.to(data.device)
    harness.choose_memory_format(module.model, data.sample, len(data.classes))
    if args.compile and not args.evaluate:
        module.model.compile()
    if data.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    name = ORIGINAL_PRECISIONS.get(args.precision, args.precision)
    return replace(args, precision=plumbing.choose_precision(name, data.device, module))


def run(request: Request, place: Place) -> dict[str, Any]:
    """Start, resume or evaluate a run. Every rank does all of this, but only rank 0 writes."""
    with ExitStack() as stack:
        folder = stack.enter_context(start.claimed(request.flags())) if ranks.rank() == 0 else {}
        machine = {"replicas": place.replicas, "num_nodes": place.num_nodes}
        settled = {**machine, "device": place.device.type, **ranks.broadcast(folder)}
        args, saved = start.configure(request, settled)
        workers = plumbing.choose_workers(args.dataloader_worker, place.device, place.replicas)
        data = stack.enter_context(closing(DataModule(args, place.device, workers)))
        module = build_module(args, data.classes, data.steps_per_epoch, saved)
        if saved and args.resume and (result := start.result_if_finished(args, saved, data)):
            return result
        state = start.current_state(args, request, saved, data)
        if len(set(ranks.gather((state.trained_on["digest"], data.val_count, state.step)))) > 1:
            raise UsageError("the machines do not all have the same data and checkpoint")
        args = fit_to_machine(module, args, data)  # after the state, so that "auto" is saved

        start.announce(args, data, state, ranks.world_size())
        log = start.open_log(args, data, state, request, ranks.rank())
        if args.evaluate:
            with ranks.Sigterm() as sigterm, true_exit_status():
                scorecard = validate(module, data, args, place, sigterm)
        else:
            scorecard = fit(module, data, state, stack.enter_context(log), args, place)
        details = extra_metrics(scorecard) if scorecard else {}
        details = {**details, "skipped_pictures": len(data.skipped())}
        return start.finish(log, state, args, data, scorecard, details)


def load_classifier(
    path: Path, typed: dict[str, Any]
) -> tuple[nn.Module, list[str], Preprocessing]:
    """For predict.py and export.py: the model of a checkpoint."""
    saved, code = checkpoint.read(path), code_digest(HERE)
    plumbing.check_before_predicting(saved, bool(typed), code)
    args = start.evaluation_config(typed, saved)
    say(f"preprocessing: {args.preprocessing}")
    return build_module(args, saved.classes, 0, saved).model, saved.classes, args.preprocessing


def parse_args(argv: Sequence[str] | None = None) -> Request:
    """The flags that were typed, and those of --config. The rest depend on the checkpoint."""
    request = presets.parse(__doc__, argv)
    for name in request.flags().keys() & IPU_FLAGS:
        raise UsageError(f"--{name.replace('_', '-')} is for IPUs: use train_ipu.py")
    return request


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    request = parse_args(argv)
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    command = [__file__, *(sys.argv[1:] if argv is None else argv)]
    with cluster.joined(Config(**request.flags()), command) as place:
        return run(request, place)


if __name__ == "__main__":
    main()
