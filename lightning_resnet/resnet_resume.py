"""What --resume and --evaluate take from a checkpoint, and what they refuse."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from common.locking import read_result

from image_folder import Preprocessing
from plumbing import UsageError, given_flags, resumed_settings
from resnet_checkpoint import MODULE_FLAGS, SETTINGS, Checkpoint, saved_preprocessing
from resnet_data import Data
from resnet_flags import Config

BATCH_SPLIT = ("micro_batch_size", "gradient_accumulation")  # free at the same global batch
MAY_CHANGE = (  # a resume keeps these too, unless they are given
    "epoch",
    "precision",
    "skip_bad_pictures",
    "validation_mode",
    "pipeline_splits",
    "loss_scaling",
    "initial_loss_scaling",
)
INHERITED = (*SETTINGS, "val_fraction", *BATCH_SPLIT, *MAY_CHANGE)  # beside MODULE_FLAGS


def requested_flags(args: Config, checkpoint: Checkpoint) -> dict[str, Any]:
    """What this command asks for. Naming the run's own --config again asks for nothing."""
    requested = given_flags(args)
    for name, value in getattr(args, "preset", {}).items():
        if name not in args.typed and value == checkpoint.get("preset", {}).get(name):
            requested.pop(name, None)
    if args.imagenet_data_path:
        requested["data"] = args.data
    return requested


def resumed_values(
    checkpoint: Checkpoint, args: Config, replicas: int, folder: Path
) -> dict[str, Any]:
    """The values that `args` must take to continue the run in `folder`."""
    if ("ipu_state" in checkpoint["optimizer_states"][0]) != (args.device == "ipu"):
        raise UsageError("cannot resume: momentum does not move to or from an IPU")
    stored = {**checkpoint["hyper_parameters"], **checkpoint["settings"]}
    if "micro_batch_size" not in stored:
        stored = {**_version_1_settings(checkpoint, replicas, folder), **stored}
    saved = {name: stored[name] for name in (*MODULE_FLAGS, *INHERITED) if name in stored}
    requested = requested_flags(args, checkpoint)
    settings = resumed_settings(saved, requested, (*MAY_CHANGE, *BATCH_SPLIT))
    return {**settings, **_split_batch(saved, requested, replicas)}


def _version_1_settings(checkpoint: Checkpoint, replicas: int, folder: Path) -> dict[str, Any]:
    """A stopped run's result.json has the flags. For a killed one, count its forward passes."""
    batches = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"]
    passes = max(1, batches // checkpoint["step"])
    micro = max(1, checkpoint["settings"]["global_batch_size"] // (passes * replicas))
    flags = read_result(folder).get("flags", {})
    if flags.get("device") != "ipu":
        flags.pop("precision", None)  # it is what "auto" chose for that machine
    return {"micro_batch_size": micro, "gradient_accumulation": passes, **flags, "val_fraction": 0}


def _split_batch(saved: dict[str, Any], requested: dict[str, Any], replicas: int) -> dict[str, int]:
    """The run's global batch, as a micro-batch and an accumulation for these replicas.

    BatchNorm sees one micro-batch, so that shrinks only if the replicas or the flags demand it.
    """
    total, saved_micro = saved["global_batch_size"], saved["micro_batch_size"]
    per_replica = max(1, total // replicas)
    nearest = max(size for size in range(1, saved_micro + 1) if per_replica % size == 0)
    micro = requested.get("micro_batch_size", nearest)
    if "gradient_accumulation" in requested:
        passes = requested["gradient_accumulation"]
    elif "global_batch_size" in requested or micro in (saved_micro, nearest, per_replica):
        passes = max(1, per_replica // micro)
    else:  # another --batch-size by itself asks for another global batch
        passes = saved["gradient_accumulation"]
    if micro * passes * replicas != total:
        raise UsageError(
            f"cannot resume: the run was started with a global batch of {total}, not --batch-size "
            f"{micro} x --gradient-accumulation {passes} x {replicas} replicas"
        )
    return {"micro_batch_size": micro, "gradient_accumulation": passes}


def check_same_data(checkpoint: Checkpoint, data: Data) -> None:
    count = checkpoint["settings"]["train_count"]
    same_digest = checkpoint.get("train_digest", data.digest()) == data.digest()
    if (checkpoint["classes"], count) != (data.classes, len(data.train)) or not same_digest:
        raise UsageError(
            f"cannot resume: the training data has changed since the run began, with {count:,} "
            "images; restore it, or choose another --output for a new run"
        )


def evaluated_values(checkpoint: Checkpoint, args: Config) -> tuple[dict[str, Any], Preprocessing]:
    """The values that `args` must take to score the checkpoint, and its preprocessing."""
    requested, settings = requested_flags(args, checkpoint), checkpoint.get("settings", {})
    values = {name: checkpoint["hyper_parameters"][name] for name in MODULE_FLAGS}
    if "data_dir" not in requested:
        values["data"] = requested.get("data", settings.get("data", args.data))
    values["val_fraction"] = requested.get("val_fraction", settings.get("val_fraction", 0))

    preprocessing = saved_preprocessing(checkpoint)
    # A Namespace made by hand holds default sizes, which nobody asked for.
    sizes = requested if hasattr(args, "given") else {}
    if "image_size" in sizes:
        preprocessing = preprocessing.with_size(sizes["image_size"])
    if "val_resize_size" in sizes:
        preprocessing = preprocessing._replace(resize=sizes["val_resize_size"])
    values["image_size"] = preprocessing.image_size
    values["val_resize_size"] = preprocessing.resize or preprocessing.image_size
    return values, preprocessing
