"""Train a ResNet with a modern recipe, in Lightning.

  python train.py --config cifar10
  python train.py --data DIR --replicas 2 --label-smoothing 0.1 --ema-decay 0.99
  python train.py --data DIR --evaluate runs/lightning_resnet/1/last.ckpt

The seams are the functions that you edit to make this example yours. They are at the top of
resnet_module.py (model, optimizer, loss, metrics) and of data.py (datasets, transforms).
The step is `training_step` in resnet_module.py, and the schedule `rate_factor` in resnet_optim.py.
Lightning's own options and callbacks go into build_trainer, in this file.

A run saves after each epoch and at --max-steps. On a CPU, --resume from the end of an epoch gives
exactly the result of an uninterrupted run. From the middle of an epoch, it takes the right number
of remaining steps, but starts again from the first images of that epoch.
"""

from __future__ import annotations

import logging
import os
import sys
import warnings
from argparse import Namespace
from contextlib import ExitStack, redirect_stdout
from importlib.util import find_spec
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import ModelCheckpoint
from pytorch_lightning.loggers import CSVLogger, Logger, TensorBoardLogger, WandbLogger
from pytorch_lightning.plugins import MixedPrecision
from pytorch_lightning.strategies import DDPStrategy
from torch import nn

from common.locking import newest_run, run_folder  # copy common/ too
from common.meters import Log, code_digest, finished_result, gather, say

import checkpoint
import cluster
import flags
from callbacks import DummyFirstPass, ExitOnSigterm, RunLog, ema
from checkpoint import EXAMPLE, Checkpoint, SafeCheckpointIO
from cluster import Launcher
from data import DataModule, digest_of
from data import validation_transform as validation_transform  # predict.py takes it from here
from flags import Argv, UsageError
from images import ImageFiles
from resnet_module import Classifier, create_optimizer, extra_metrics
from resnet_module import to_probabilities as to_probabilities  # also for predict.py

NEEDLESS_WARNINGS = (  # advice that does not fit this script
    "Checkpoint directory .* exists and is not empty",  # it contains the run's lock file
    "The dirpath has changed|Be aware that when using `ckpt_path`",  # a moved or an older run
    "Using `DistributedSampler` with the dataloaders",  # Classifier drops the repeats
    "The '.*' does not have many workers|.* available but not used",
    "The number of training batches .* is smaller than the logging interval",
    "Found .* in eval mode at the start of training",  # a frozen layer
    "Detected call of `lr_scheduler.step",  # when fp16's scaler skips the first step
    ".*LeafSpec.* is deprecated",  # Lightning calls a deprecated part of PyTorch
)


def build_trainer(args: Namespace, data: DataModule, log: Log, launcher: Launcher) -> pl.Trainer:
    """An ordinary Trainer. Add any of Lightning's options and callbacks here."""
    folder = args.checkpoint_output_dir or args.output
    callbacks = [
        RunLog(log, args),  # writes metrics.jsonl, and enforces --max-steps
        ExitOnSigterm(),  # with status 143, and without saving
        DummyFirstPass(),  # keeps a resume exact under DDP
        ModelCheckpoint(
            folder,
            filename="last",
            save_on_train_epoch_end=True,
            enable_version_counter=False,
            mode="max",  # unused; it lets Lightning tell this one from a second one of yours
        ),
    ]
    if args.ema_decay:
        callbacks.append(ema(args))  # validation then uses the averaged weights
    plugins: list[Any] = [launcher, SafeCheckpointIO(log, args.gradient_accumulation)]
    precision = cluster.choose_precision(args)
    if precision == "fp16":  # as a plug-in, since the Trainer's own option refuses it on a CPU
        plugins.append(MixedPrecision("16-mixed", args.device))
    has_nccl = args.device == "cuda" and torch.distributed.is_nccl_available()  # Windows has none
    ddp = DDPStrategy(process_group_backend="nccl" if has_nccl else "gloo")
    steps_per_epoch = len(data.train_set or []) // args.global_batch_size  # None under --evaluate
    return pl.Trainer(
        accelerator=args.device,
        devices=args.replicas,
        num_nodes=args.num_nodes,
        strategy=ddp if args.replicas * args.num_nodes > 1 else "auto",
        precision="bf16-mixed" if precision == "bf16" else None,
        benchmark=True,
        max_epochs=args.epoch,
        accumulate_grad_batches=args.gradient_accumulation,
        gradient_clip_val=args.clip_grad,
        check_val_every_n_epoch=args.epoch if args.validation_mode == "after" else 1,
        limit_val_batches=None if data.validates else 0,
        num_sanity_val_steps=0,
        default_root_dir=folder,  # under SLURM, Lightning loads any hpc_ckpt_* found there
        logger=False if args.evaluate else build_loggers(args, log),
        log_every_n_steps=min(50, steps_per_epoch),
        enable_progress_bar=sys.stdout.isatty(),
        enable_model_summary=False,
        callbacks=callbacks,
        plugins=plugins,
    )


def build_loggers(args: Namespace, log: Log) -> list[Logger]:
    """They record whatever the module passes to `self.log`. A resume starts a new CSV file."""
    for name in ("tensorboard", "wandb"):
        if getattr(args, name) and not find_spec(name):
            raise UsageError(f"--{name} needs `pip install {name}`")
    loggers: list[Logger] = [CSVLogger(args.output, "csv")]
    if args.tensorboard:  # purging hides what a killed run logged after its last checkpoint
        options: Any = {"default_hp_metric": False, "purge_step": log.logged_step + 1}
        loggers.append(TensorBoardLogger(args.output, "tensorboard", version="", **options))
    if args.wandb and log.folder:  # only the first process has a folder
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")  # turns off W&B's crash reports
        import wandb

        project = os.environ.get("WANDB_PROJECT") or EXAMPLE
        logger = WandbLogger(project=project, id=log.run_id, save_dir=args.output)
        try:
            run = logger.experiment
        except wandb.Error as error:
            raise UsageError(f"--wandb: {error}") from error
        # Lightning never ends the run, so W&B would not learn that it failed.
        log.push(lambda failure, *_: run.finish(exit_code=1 if failure else 0))
        loggers.append(logger)
    return loggers


def run(asked: flags.Values, launcher: Launcher, stack: ExitStack) -> dict[str, Any]:
    """Start, resume or evaluate a run. Every process runs this, but only the first writes files.

    `asked` has the flags that the user gave, `args` has all flags, and `saved` is the checkpoint.
    """
    is_first = launcher.node_rank() == launcher.local_rank() == 0
    with redirect_stdout(sys.stdout if is_first else None):  # the others set up in silence
        asked = asked | choose_folder(flags.parse(asked), stack if is_first else None)
        args, saved = read_flags(asked)
        cluster.set_up_device(args)
        data = DataModule(args, saved)
        module = build_module(args, data.classes, saved)
        if args.evaluate:
            checkpoint.check_input(saved, data)
        elif args.resume:
            check_resume(args, saved, module)
        has_steps = not args.evaluate and not has_ended(args, saved)
        if args.resume and not has_steps:  # reuse the result, unless the code or data changed
            digests = code_digest(HERE), digest_of(data.val_set)
            if result := finished_result(args.output, saved["step"], *digests):
                return result
        log = open_log(args, saved, is_first)
        # Register only the Log's exit, which ends the W&B run. Entering the Log would start its
        # own loggers, and here Lightning's are used instead.
        stack.push(log)
        announce(args, data, saved)

    trainer = build_trainer(args, data, log, launcher)
    if has_steps:
        if args.compile:
            module.model.compile()
        # From a checkpoint, Lightning restores the weights, the optimizer and the step count.
        trainer.fit(module, datamodule=data, ckpt_path=checkpoint_path(args) if saved else None)
    if data.validates and not module.scorecard:  # unless `fit` has just scored these weights
        trainer.validate(module, datamodule=data, verbose=False)
    return finish(log, module, data, step=max(trainer.global_step, saved.get("step", 0)))


def choose_folder(args: Namespace, locks: ExitStack | None) -> flags.Values:
    """Decide the run folder, the checkpoint folder, and whether the run resumes.

    Only the first process passes `locks`, and it locks both folders until the run ends.
    """
    if args.evaluate and args.resume:
        raise UsageError("--evaluate and --resume exclude each other")
    output, resume, checkpoint_dir = args.output, args.resume, args.checkpoint_output_dir
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    if is_requeued and not (args.evaluate or resume):  # SLURM repeats the first command
        if not (checkpoint_dir or output):
            raise UsageError("a requeued job needs --output, to find its run again")
        resume = checkpoint.find(checkpoint_dir or output).is_file()

    if checkpoint_dir and resume and not output:
        saved = checkpoint.read(checkpoint.find(checkpoint_dir))
        output = Path(saved.get("run_folder") or checkpoint_dir)
    is_same = checkpoint_dir and output and checkpoint_dir.resolve() == output.resolve()
    if args.evaluate or is_same:
        checkpoint_dir = None

    if locks:
        if checkpoint_dir:
            locks.enter_context(run_folder(checkpoint_dir, flags.RUNS, "*.ckpt", resume))
        # If the checkpoints are kept elsewhere, recognise the run folder by its metrics file.
        marker = "metrics.jsonl" if checkpoint_dir and resume else "*.ckpt"
        output = locks.enter_context(run_folder(output, flags.RUNS, marker, resume))
    elif not output:  # the other processes write nothing, and need only find the checkpoint
        output = newest_run(flags.RUNS, "*.ckpt") if resume else flags.RUNS
    return {"output": output, "resume": resume, "checkpoint_output_dir": checkpoint_dir}


def checkpoint_path(args: Namespace) -> Path:
    return checkpoint.find(args.evaluate or args.checkpoint_output_dir or args.output)


def read_flags(asked: flags.Values) -> tuple[Namespace, Checkpoint]:
    """All the flags, and the checkpoint that they inherit from. For a new run, that is empty."""
    args = flags.parse(asked)
    if args.evaluate:
        saved = checkpoint.read(checkpoint_path(args))
        return flags.for_model(asked, saved["settings"]), saved
    if args.resume:
        saved = checkpoint.read(checkpoint_path(args), args.output, checkpoint.TO_RESUME)
        return flags.for_resume(asked, saved["settings"]), saved
    return flags.for_new_run(asked), {}


def build_module(args: Namespace, classes: list[str], saved: Checkpoint) -> Classifier:
    torch.manual_seed(args.seed)
    module = Classifier(classes, **vars(args))
    if saved:  # `fit` would load it too, but evaluation and prediction never call that
        module.on_load_checkpoint(saved)  # raises if this code computes other outputs
        try:
            module.load_state_dict(saved["state_dict"])
        except RuntimeError as error:
            cause = str(error).splitlines()[1].strip()[:200]
            raise UsageError(f"the weights do not fit create_model's model: {cause}") from error
    return module


def check_resume(args: Namespace, saved: Checkpoint, module: Classifier) -> None:
    if args.epoch * saved["steps_per_epoch"] < saved["step"]:
        raise UsageError(f"cannot resume: the run is already past --epochs {args.epoch}")
    optimizer = create_optimizer(module.model, args)
    sizes = [len(group["params"]) for group in optimizer.param_groups]
    saved_sizes = [len(group["params"]) for group in saved["optimizer_states"][0]["param_groups"]]
    name = saved.get("optimizer_class", type(optimizer).__name__)
    if (type(optimizer).__name__, sizes) != (name, saved_sizes):
        raise UsageError(
            f"cannot resume: create_optimizer no longer gives the run's {name} with its groups of "
            "weights.\nUndo the edit, or choose another --output for a new run."
        )


def has_ended(args: Namespace, saved: Checkpoint) -> bool:
    """Whether no step is left. After EarlyStopping, a run continues only with more --epochs."""
    if not saved:
        return False
    is_finished = saved["is_finished"] and args.epoch <= saved["settings"]["epoch"]
    last_step = min(args.epoch * saved["steps_per_epoch"], args.max_steps or sys.maxsize)
    return is_finished or saved["step"] >= last_step


def open_log(args: Namespace, saved: Checkpoint, writes: bool) -> Log:
    state = saved.get("log", {})
    if args.evaluate:  # start a new log, but keep the record of the code that trained the model
        state = {"code": state.get("code", [])}
    folder, values = args.output if writes else None, flags.plain(vars(args))
    values["precision"] = cluster.choose_precision(args)
    return Log(EXAMPLE, folder, values, code_digest(HERE), args.device, state)


def announce(args: Namespace, data: DataModule, saved: Checkpoint) -> None:
    precision = cluster.choose_precision(args)
    say(f"device {args.device}, precision {precision}, processes {args.replicas * args.num_nodes}")
    if args.evaluate:
        say(f"evaluating {checkpoint_path(args)} on {len(data.val_set):,} images")
    else:
        say(
            f"{args.model}: epochs {args.epoch}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n{len(data.train_set):,} training and "
            f"{len(data.val_set):,} validation images in {len(data.classes)} classes"
        )
    view = ", ".join(f"{name} {value}" for name, value in flags.preprocessing(args).items())
    say(f"preprocessing: {view}")
    if args.resume:
        say(f"resuming {args.output} at step {saved['step']}")


def finish(log: Log, module: Classifier, data: DataModule, step: int) -> dict[str, Any]:
    """Write predictions.csv and result.json. All processes call this together."""
    args, scorecard = data.args, module.scorecard
    skipped = set().union(*gather(data.skipped))
    details = {
        **(extra_metrics(scorecard) if scorecard else {}),
        "model": args.model if args.width == 64 else f"{args.model} of width {args.width}",
        "step": step,
        "total_steps": None if args.evaluate else args.epoch * module.steps_per_epoch,
        "data_digest": data.record.get("data_digest"),
        "val_digest": digest_of(data.val_set),
        "unscored_copies": data.unscored_copies,
        "skipped_pictures": len(skipped),
    }
    if skipped:
        say(f"note: {len(skipped):,} unreadable images were skipped")
    files = data.val_set.split.paths() if isinstance(data.val_set, ImageFiles) else []
    return log.finish(scorecard, checkpoint_path(args), details, [f.absolute() for f in files])


def load_classifier(
    path: Path, device: str = "cpu", **given: Any
) -> tuple[nn.Module, list[str], Namespace]:
    """For predict.py and export.py: the model, its classes and its flags.

    Preprocessing flags in `given` override the saved ones.
    """
    saved = checkpoint.read(checkpoint.find(path))
    args = flags.for_model({"device": device, **given}, saved["settings"])
    checkpoint.check_input(saved)
    if saved.get("own_transform") and given.keys() != set(flags.INPUT_FLAGS):
        raise UsageError(
            "this run used a custom validation transform; describe it by giving all of "
            "--image-size, --resize, --interpolation, --mean and --std"
        )
    return build_module(args, saved["classes"], saved).model.to(args.device), saved["classes"], args


def training_sets(path: Path) -> list[tuple[int, float]]:
    """For export.py: the number of images and the --val-fraction of each known training set."""
    saved = checkpoint.read(checkpoint.find(path))
    return saved["unhashed"] or [(saved["train_count"], saved["settings"]["val_fraction"])]


@flags.short_errors()
def main(argv: Argv = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    for name in ("pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    for message in NEEDLESS_WARNINGS:
        warnings.filterwarnings("ignore", message)
    asked = flags.read_command(argv, __doc__)
    launcher, replicas, nodes = cluster.find_launcher(flags.parse(asked))
    if replicas > 1 and argv is not None and not launcher.creates_processes_externally:
        raise UsageError("main(argv) cannot start --replicas; give them on the command line")
    with ExitStack() as stack:
        result = run(asked | {"replicas": replicas, "num_nodes": nodes}, launcher, stack)
    cluster.leave_process_group()
    return result


if __name__ == "__main__":
    main()
