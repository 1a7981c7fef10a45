"""From a command to a run folder, a Config and a state: for a new run, a resume or an evaluation.

train.py and train_ipu.py both start and end here.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.accuracy import Scorecard, ScoreMeter
from common.locking import FolderLock, run_folder
from common.meters import Log, code_digest, say

import checkpoint
import plumbing
import slurm
from checkpoint import EXAMPLE, NAME, SPARE_NAME, Checkpoint
from data import DataModule
from flags import PREDICT_FLAGS, RUNS, Config, checked, dependent_defaults
from image_folder import CropAndFlip, copies_in, data_digest, path_of, val_digest
from plumbing import FIXED, KEPT, UsageError
from presets import Request

HERE = Path(__file__).resolve().parent

# The run folder


@contextmanager
def claimed(flags: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """For rank 0: hold the run's folders. Gives the values of --output and --resume."""
    requeued = slurm.requeued_run(flags)
    output, resume = requeued or flags.get("output"), bool(requeued or flags.get("resume"))
    apart = None if flags.get("evaluate") else flags.get("checkpoint_output_dir")
    if apart and output and apart.resolve() == output.resolve():
        apart = None
    with ExitStack() as locks:
        if apart:
            locks.enter_context(FolderLock(apart))
            if (apart / NAME).exists() and not resume:
                raise FileExistsError(f"{apart / NAME} is there; continue it with --resume")
            if resume and not output and (named := checkpoint.read(apart / NAME).run_folder):
                output = Path(named)
        sign_of_a_run = "metrics.jsonl" if apart else f"{NAME}*"
        folder = locks.enter_context(run_folder(output, RUNS, sign_of_a_run, resume, EXAMPLE))
        if apart and (folder / NAME).exists():
            raise UsageError(f"{folder} has a checkpoint of its own; name the run with --output")
        spare = (apart or folder) / SPARE_NAME
        if resume and spare.exists():  # the run was killed in a validation
            spare.replace(spare.with_name(NAME))
        yield {"output": folder, "resume": resume}


def checkpoint_path(args: Config) -> Path:
    return args.evaluate or (args.checkpoint_output_dir or args.output) / NAME


# The Config


def configure(request: Request, settled: dict[str, Any]) -> tuple[Config, Checkpoint | None]:
    """`settled` has the flags that the machine, the launcher and the run folder decide."""
    flags = {**request.flags(), **settled}
    asked = Config(**flags)
    replicas = asked.replicas * asked.num_nodes
    if not (asked.evaluate or asked.resume):
        values = {**dependent_defaults(flags), **flags, **_new_batch(flags, replicas)}
        return checked(Config(**values)), None

    saved = checkpoint.read(checkpoint_path(asked), None if asked.evaluate else asked.output)
    flags = {**request.flags(plumbing.known_values(Config, saved.preset)), **settled}
    if asked.evaluate:
        return checked(evaluation_config(flags, saved)), saved
    if any("ipu_state" in state for state in saved.optimizer_states) != (asked.device == "ipu"):
        raise UsageError("cannot resume: an optimizer's state does not move to or from an IPU")
    values = plumbing.resumed(Config, saved.settings, flags)
    values.update(_resumed_batch(flags, saved.settings, replicas))
    return checked(Config(**values, trained_on=saved.trained_on)), saved


def evaluation_config(flags: dict[str, Any], saved: Checkpoint) -> Config:
    """The checkpoint decides the model. The flags may choose the data, and how it is seen."""
    recipe = plumbing.inherited(Config, saved.settings)
    if "data_dir" in flags:
        recipe["data"] = "cifar10"
    if "image_size" in flags:  # keep the same view of the image
        view = Config(**recipe).preprocessing.with_size(flags["image_size"])
        recipe["val_resize_size"] = view.resize
    chosen = {key: flags[key] for key in ("data", "val_fraction", *PREDICT_FLAGS) if key in flags}
    return Config(**{**flags, **recipe, **chosen}, trained_on=saved.trained_on)


def _new_batch(flags: dict[str, Any], replicas: int) -> dict[str, int]:
    """The accumulation and the global batch, which must agree at this count of replicas."""
    micro, total = Config(**flags).micro_batch_size, flags.get("global_batch_size")
    passes = flags.get("gradient_accumulation", max(1, (total or 0) // (micro * replicas)))
    if total not in (None, micro * replicas * passes):
        raise UsageError(
            f"--global-batch-size {total} is not --micro-batch-size {micro} x {replicas} replicas "
            "x a whole --gradient-accumulation"
        )
    return {"gradient_accumulation": passes, "global_batch_size": micro * replicas * passes}


def _resumed_batch(flags: dict[str, Any], saved: dict[str, Any], replicas: int) -> dict[str, int]:
    """The run's global batch, as a micro-batch and an accumulation for these replicas.

    BatchNorm sees one micro-batch, so that shrinks only if the replicas or the flags demand it.
    """
    total, saved_micro = saved["global_batch_size"], saved["micro_batch_size"]
    per_replica = max(1, total // replicas)
    nearest = max(size for size in range(1, saved_micro + 1) if per_replica % size == 0)
    micro = flags.get("micro_batch_size", nearest)
    if "gradient_accumulation" in flags:
        passes = flags["gradient_accumulation"]
    elif "global_batch_size" in flags or micro in (saved_micro, nearest, per_replica):
        passes = max(1, per_replica // micro)
    else:  # another --batch-size by itself asks for another global batch
        passes = saved["gradient_accumulation"]
    if micro * passes * replicas != total:
        raise UsageError(
            f"cannot resume: the run was started with a global batch of {total}, not --batch-size "
            f"{micro} x --gradient-accumulation {passes} x {replicas} replicas"
        )
    return {"micro_batch_size": micro, "gradient_accumulation": passes}


# The state


def last_step(args: Config, data: DataModule) -> int:
    """Where this command stops."""
    total_steps = args.epoch * data.steps_per_epoch
    return min(total_steps, args.max_steps or total_steps)


def result_if_finished(args: Config, saved: Checkpoint, data: DataModule) -> dict[str, Any] | None:
    total_steps = args.epoch * data.steps_per_epoch
    digests = code_digest(HERE), val_digest(data.val_set)
    return plumbing.finished_result(args.output, saved.step, total_steps, args.max_steps, *digests)


def current_state(
    args: Config, request: Request, saved: Checkpoint | None, data: DataModule
) -> Checkpoint:
    """What the run's checkpoints will say. Training adds the tensors, and moves the step on."""
    if saved and args.evaluate:
        return saved
    last_side = args.image_size / {"standard": 32, "pooled": 16, "small": 8}[args.stem]
    if args.norm_type == "batch" and args.micro_batch_size == 1 and last_side <= 1:
        raise UsageError("BatchNorm needs two images or more per batch; raise --batch-size")
    settings = plumbing.values_of(args, FIXED, KEPT)
    of_preset = plumbing.values_of(Config(**request.preset), FIXED, KEPT)
    preset = {name: value for name, value in of_preset.items() if name in request.preset}
    description: dict[str, Any] = {
        "state_dict": {},
        "optimizer_states": [],
        "settings": settings,
        "preset": {**saved.preset, **preset} if saved else preset,
        "classes": data.classes,
        "trained_on": data.record,
        "preprocessing": dict(args.preprocessing._asdict()),
        "own_transform": data.has_own_transform(),
        "run_folder": str(args.output) if args.checkpoint_output_dir else None,
    }
    if saved:
        data.train.skipped.update(saved.skipped)
        return replace(saved, **description)
    return Checkpoint(**description, step=0, log={}, optimizer_class="")


# The log


def open_log(args: Config, data: DataModule, state: Checkpoint, request: Request, rank: int) -> Log:
    folder = args.output if rank == 0 else None
    if folder and (marker := slurm.marker(request.flags())):
        (folder / marker).touch()
    saved = {"code": state.log.get("code", [])} if args.evaluate else state.log
    return Log(EXAMPLE, folder, plumbing.values_of(args), code_digest(HERE), data.device, saved)


def announce(args: Config, data: DataModule, state: Checkpoint, processes: int) -> None:
    say(f"device {args.device}, precision {args.precision}, processes {processes}")
    if args.evaluate:
        say(f"evaluating {args.evaluate} on {data.val_count:,} images")
    else:
        say(
            f"{args.model}: epochs {args.epoch}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n"
            f"{len(data.train_set):,} training and {data.val_count:,} validation images "
            f"in {len(data.classes)} classes\n"
            f"augmentation: {_describe_augmentation(data.train_set, args)}"
        )
    own = data.has_own_transform()
    say(f"preprocessing: {'that of create_datasets' if own else args.preprocessing}")
    if args.resume:
        say(f"resuming {args.output} at step {state.step}")


def _describe_augmentation(dataset: Any, args: Config) -> str:
    """Read from the dataset itself, so that it stays true when the seams are edited."""
    steps = getattr(getattr(dataset, "transform", None), "transforms", None)
    if steps is None:
        return "that of create_datasets"
    steps = [step for step in steps if getattr(step, "p", 1) > 0]  # `p` is its probability
    parts = [str(step) if isinstance(step, CropAndFlip) else type(step).__name__ for step in steps]
    parts = [part for part in parts if part not in ("Resize", "ToPILImage", "PILToTensor")]
    strengths = {"mixup": args.mixup_alpha, "CutMix": args.cutmix_alpha}
    parts += [f"{name} {alpha:g}" for name, alpha in strengths.items() if alpha]
    return "; ".join(parts) or "none"


def row_is_missing(log: Log, state: Checkpoint, args: Config, data: DataModule) -> bool:
    """Whether the run was stopped between an epoch's last step and its row of metrics.jsonl."""
    has_ended = state.step % data.steps_per_epoch == 0 or state.step >= last_step(args, data)
    return has_ended and state.train_sums is not None and log.logged_step < state.step


def add_row(
    log: Log, state: Checkpoint, args: Config, data: DataModule, scorecard: Scorecard | None
) -> None:
    """Log an epoch, or the part of one that --max-steps left."""
    if scorecard:
        plumbing.check_scores(scorecard.scores)
    train = ScoreMeter(data.device, state.train_sums).scores()
    epoch = math.ceil(state.step / data.steps_per_epoch)
    log.add_epoch(epoch, args.epoch, state.step, state.rate, train, scorecard, args.mixes_labels)
    if state.step % data.steps_per_epoch == 0:
        state.train_sums = None


def finish(
    log: Log,
    state: Checkpoint,
    args: Config,
    data: DataModule,
    scorecard: Scorecard | None,
    details: dict[str, Any],
) -> dict[str, Any]:
    """Write predictions.csv and result.json."""
    if scorecard:
        plumbing.check_scores(scorecard.scores)
    elif log.folder:  # an earlier part of the run may have left those of older weights
        (log.folder / "predictions.csv").unlink(missing_ok=True)
    details = {
        **details,
        "model": args.model if args.width == 64 else f"{args.model} of width {args.width}",
        "step": state.step,
        "data_digest": data_digest(state.trained_on),
        "val_digest": val_digest(data.val_set),
        "unscored_copies": copies_in(data.val_set),
    }
    return log.finish(scorecard, checkpoint_path(args), details, path_of(data.val_set))
