"""What this example adds to Lightning's checkpoint, and how the file is written and read.

A checkpoint contains no code, and its weights may also fit a model that computes something else,
such as one with another stride. So it keeps a fingerprint: a synthetic test image after the
validation transform, and the model's logits for it. The code that loads it must reproduce both.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from common.accuracy import same_outputs
from common.locking import atomic_write, checked_load, on_cpu
from common.meters import Log, log_from_folder, read_result

import flags
from data import DataModule, normalise, to_tensor, validation_transform
from flags import UsageError
from images import drawn_image
from model import evaluating

Checkpoint = dict[str, Any]

EXAMPLE = "lightning_resnet"
FORMAT_VERSION = 4
NAME = "last.ckpt"
# The keys that a checkpoint must have
TO_SCORE = ("classes", "settings", "state_dict", "step", "seen_digests", "unhashed")
TO_RESUME = ("optimizer_states", "lr_schedulers", "loops", "callbacks", "log", "is_finished")


def add_description(content: Checkpoint, module: Any) -> None:
    """Add what --evaluate, predict.py and export.py need, under any Trainer."""
    if module.rows is not None and "current_model_state" in content:
        # SLURM's signal came during validation, when the EMA is swapped into the model. Undo that.
        weights, average = content["state_dict"], content["current_model_state"]
        content.update(state_dict=average, current_model_state=weights)
    content.update(
        example=EXAMPLE,
        format_version=FORMAT_VERSION,
        classes=module.classes,
        settings=flags.to_save(module.args),
        preprocessing=flags.preprocessing(module.args),  # for other programs to read
        step=module.global_step,
        steps_per_epoch=module.steps_per_epoch,
    )
    data = module.trainer.datamodule
    if isinstance(data, DataModule):
        content.update(
            data.record, skipped=sorted(data.skipped), fingerprint=data.fingerprint_input()
        )
    else:  # loaders of your own, so we cannot tell which images were trained on
        fingerprint = {"image": usual_input(content), "is_drawn": True}
        content.update(seen_digests="", unhashed=[(0, 0.0)], fingerprint=fingerprint)
    content["fingerprint"]["logits"] = fingerprint_logits(content, module)


def usual_input(content: Checkpoint) -> Tensor:
    """The synthetic test image, through validation_transform with the checkpoint's flags."""
    return to_tensor(validation_transform(flags.parse(content["settings"]))(drawn_image()))


@torch.no_grad()
def fingerprint_logits(content: Checkpoint, module: Any) -> Tensor:
    """What this code computes with the checkpoint's weights, which may be the EMA."""
    device = next(module.parameters()).device
    weights = {name: each.to(device) for name, each in content["state_dict"].items()}
    image = normalise(content["fingerprint"]["image"][None], flags.parse(content["settings"]))
    eagerly = torch.compiler.set_stance("force_eager")  # one image is not worth compiling for
    with eagerly, evaluating(module), torch.autocast(device.type, enabled=False):
        logits = torch.func.functional_call(module, weights, image.to(device), tie_weights=False)
    if not all(each.isfinite().all() for each in [logits, *module.parameters()]):
        raise UsageError("the weights or their outputs are not finite; lower --lr")
    return logits.cpu()


def check_outputs(content: Checkpoint, module: Any) -> None:
    """Check that the model reproduces the fingerprint's logits.

    If the weights' names or shapes differ, do nothing: load_state_dict then reports which.
    """
    ours, theirs = (
        {name: each.shape for name, each in weights.items()}
        for weights in (module.state_dict(), content["state_dict"])
    )
    if "fingerprint" not in content or ours != theirs:
        return
    logits = fingerprint_logits(content, module)
    if not same_outputs(logits, content["fingerprint"]["logits"].cpu()):
        raise UsageError(
            "the model that create_model builds does not give the checkpoint's outputs.\n"
            "Use the scripts of the project that wrote it, without later edits."
            " The vision-recipes command takes that project as --code FOLDER."
        )


def check_input(content: Checkpoint, data: DataModule | None = None) -> None:
    """Check that validation_transform, or the Dataset's own, gives the fingerprint's image."""
    if not (saved := content.get("fingerprint")):
        return
    before = saved["image"]
    for image in [usual_input(content), *([data.fingerprint_input()["image"]] if data else [])]:
        is_alike = (image.shape, image.dtype) == (before.shape, before.dtype)
        if is_alike and (not saved["is_drawn"] or same_outputs(image.float(), before.float())):
            return
    raise UsageError(
        "validation_transform does not prepare an image as the run's validation did.\n"
        "Use the scripts of the project that wrote it, and make that function do what the run did."
        " The vision-recipes command takes that project as --code FOLDER."
    )


class SafeCheckpointIO(TorchCheckpointIO):
    """Makes the Trainer write checkpoints atomically, and verify those that it reads."""

    def __init__(self, log: Log, accumulation: int) -> None:
        self.log, self.accumulation = log, accumulation

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        path = Path(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self.log.remove_result()
        with atomic_write(path) as file:
            torch.save(on_cpu(checkpoint), file)
        self.log.write_metrics()
        for outdated in requeue_saves(path.parent) if path.name == NAME else []:
            outdated.unlink()

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> Checkpoint:
        """Rebuild Lightning's progress counters from the step, so a resume takes the steps left.

        The saved counters would be wrong in two ways. They count an epoch that --max-steps cut
        short as complete, and they count micro-batches, whose size a resume may change.
        """
        content = read(Path(path))
        loop, step = content["loops"]["fit_loop"], content["step"]
        epochs, steps = divmod(step, content["steps_per_epoch"])
        begun = epochs + (steps > 0)
        for counts in loop["epoch_progress"].values():
            counts.update(ready=begun, started=begun, processed=epochs, completed=epochs)
        batches = loop["epoch_loop.batch_progress"]
        for name, done in ("total", step), ("current", steps):
            batches[name] = dict.fromkeys(batches[name], done * self.accumulation)
        batches["is_last_batch"] = False
        del loop["epoch_loop.val_loop.batch_progress"]
        return content


def requeue_saves(folder: Path) -> list[Path]:
    """The checkpoints that Lightning saved on SLURM's SIGUSR1, oldest first.

    They are newer than last.ckpt, since saving that deletes them.
    """
    return sorted(folder.glob("hpc_ckpt_*.ckpt"), key=lambda path: (len(path.name), path.name))


def find(path: Path) -> Path:
    """The path itself, or the latest checkpoint in it if it is a folder."""
    return [path / NAME, *requeue_saves(path)][-1] if path.is_dir() else path


def read(path: Path, run_folder: Path | None = None, needed: tuple[str, ...] = ()) -> Checkpoint:
    content = checked_load(path)
    if content.get("example") != EXAMPLE:
        raise UsageError(f"{path} is not a checkpoint of {EXAMPLE}")
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{path} has format {content['format_version']}, from a newer release")
        if content["format_version"] < FORMAT_VERSION:
            content = upgrade(content, run_folder or path.parent)
        if missing := [key for key in TO_SCORE + needed if key not in content]:
            raise KeyError(missing[0])
        return content
    except KeyError as error:
        raise UsageError(f"{path} is an incomplete checkpoint: it lacks {error}") from None


def upgrade(old: Checkpoint, run_folder: Path) -> Checkpoint:
    """Convert an older checkpoint to the current format, so that no other code has to read it."""
    settings, record = dict(old["settings"]), old.get("trained_on", {})
    new = {**old, "steps_per_epoch": old["hyper_parameters"]["steps_per_epoch"]}
    if old["format_version"] == 1:  # some flags were saved only in a stopped run's result.json
        stopped = read_result(run_folder).get("flags", {})
        passes = old.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
        passes = max(1, passes["total"]["ready"] // old["step"]) if passes else 1
        kept = stopped.keys() & {"micro_batch_size", "skip_bad_pictures", "validation_mode"}
        settings |= {"micro_batch_size": settings["global_batch_size"] // passes, "val_fraction": 0}
        settings |= {name: stopped[name] for name in kept}
    if old["format_version"] <= 2:
        view = {k: v for k, v in old.get("preprocessing", {}).items() if k in flags.INPUT_FLAGS}
        settings = old["hyper_parameters"] | settings | view | {"ema_warmup": False}
        settings["scale"] = [0.08, 1.0] if settings["data"] == "imagenet" else None
        settings["skip_bad_images"] = settings.pop("skip_bad_pictures", False)
        record = {"count": settings.pop("train_count")}
        new["log"] = log_from_folder(run_folder, old["step"])
    for state in old.get("optimizer_states", []):
        if "ipu_state" in state:  # an IPU's optimizer state cannot be resumed on other devices
            del new["optimizer_states"]
        for group in state["param_groups"]:
            group["fused"] = None  # Lightning cannot clip for a fused optimizer
    # Older releases left empty files out of the count, and kept counting a removed bad image.
    count = record["count"] + len(record.get("empty", []))
    bad_images = len(old.get("skipped", [])) + len(old.get("unreadable", []))
    new["count_may_differ_by"] = bad_images + len(list(run_folder.glob("unreadable/*.json")))
    new.update(train_count=count, seen_digests="", unhashed=[(count, settings["val_fraction"])])
    new["is_finished"] = old["step"] >= settings["epoch"] * new["steps_per_epoch"]
    return new | {"settings": flags.plain(without_retired(settings))}


def without_retired(settings: dict[str, Any]) -> dict[str, Any]:
    """Drop the settings of formats 1 to 3 that are not flags, also for `load_from_checkpoint`."""
    retired = {"classes", "steps_per_epoch", "optimizer_outline", "device_iterations"}
    retired |= {"pipeline_splits", "loss_scaling", "initial_loss_scaling"}
    return {name: value for name, value in settings.items() if name not in retired}
