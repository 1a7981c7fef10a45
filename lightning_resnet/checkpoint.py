"""What a checkpoint holds, how older ones are read, and how to save safely."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins.io import TorchCheckpointIO
from torch import Tensor

from common.locking import atomic_write, read_result
from common.meters import log_from_folder

import ranks
from flags import IMAGENET_SCALE, Config
from image_files import Preprocessing
from plumbing import FIXED, KEPT, UsageError, on_cpu, read_checkpoint, read_tensors, values_of
from resnet_optim import OPTIMIZERS

EXAMPLE = "lightning_resnet"
FORMAT_VERSION = 3
NAME = "last.ckpt"
SPARE_NAME = "last.ckpt.unvalidated"  # stands beside it while an epoch is being validated
MISFIT = "the checkpoint's weights do not fit create_model's model"


@dataclass
class Checkpoint:
    """The run's state. The file is Lightning's, with these fields among its keys."""

    state_dict: dict[str, Tensor]  # the keys begin with "model."; under --ema-decay, the EMA
    optimizer_states: list[dict[str, Any]]  # Lightning fills in this and the one above
    settings: dict[str, Any]  # the fields of Config that are saved
    preset: dict[str, Any]  # what --config said of them
    classes: list[str]
    trained_on: dict[str, Any]  # enough about the training data to notice a change
    preprocessing: dict[str, Any]  # the fields of Preprocessing, for other programs to read
    own_transform: bool  # whether create_datasets prepares validation images in another way
    run_folder: str | None  # under --checkpoint-output-dir, the checkpoint lies elsewhere
    step: int  # optimizer steps taken: the only position
    log: dict[str, Any]  # the rows of metrics.jsonl, and the time
    optimizer_class: str
    rate: float = 0.0  # the learning rate that the optimizer held for the last step
    train_sums: list[float] | None = None  # the ScoreMeter of an epoch that is not yet in the log
    skipped: tuple[str, ...] = ()  # why each bad image was left out

    def own_keys(self) -> dict[str, Any]:
        """All that the file holds beside Lightning's keys."""
        own = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **vars(self)}
        del own["state_dict"], own["optimizer_states"]
        return own


def read(path: Path, run_folder: Path | None = None) -> Checkpoint:
    to_today = partial(upgrade, run_folder=run_folder)
    return read_checkpoint(Checkpoint, path, EXAMPLE, FORMAT_VERSION, to_today)


def write(content: dict[str, Any], path: Path) -> None:
    with atomic_write(path) as file:
        torch.save(on_cpu(content), file)


class SafeCheckpointIO(TorchCheckpointIO):
    """For the Trainer. It writes a file whole or not at all, and runs no code from one."""

    def save_checkpoint(self, checkpoint: Any, path: Any, storage_options: Any = None) -> None:
        write(checkpoint, Path(path))

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> dict[str, Any]:
        content = read_tensors(Path(path))
        # Without most of these, Lightning would start that part afresh, and say nothing.
        needed = ["pytorch-lightning_version", "loops", "lr_schedulers", "callbacks"]
        if content["settings"].get("ema_decay"):
            needed += ["current_model_state", "averaging_state"]
        if missing := [key for key in needed if key not in content]:
            raise UsageError(f"{path} is not a whole checkpoint: it lacks {', '.join(missing)}")
        return content


def upgrade(old: dict[str, Any], path: Path, run_folder: Path | None) -> dict[str, Any]:
    """Give any older checkpoint today's fields. No other code knows that there are older ones."""
    if "example" not in old:
        raise UsageError(f"{path} is not a checkpoint of {EXAMPLE}")
    run_folder = run_folder or path.parent
    settings = {**old["hyper_parameters"], **old["settings"]}
    if "micro_batch_size" not in settings:
        settings = {**_version_1_settings(old, run_folder), **settings}
    del settings["classes"], settings["steps_per_epoch"]
    count = settings.pop("train_count")
    usual_class = OPTIMIZERS[settings["optimizer"]].__name__
    optimizer_class = settings.pop("optimizer_outline", usual_class).split()[0]
    settings["skip_bad_images"] = settings.pop("skip_bad_pictures", False)
    settings["ema_warmup"] = False
    settings["scale"] = IMAGENET_SCALE if settings["data"] == "imagenet" else None
    view = Preprocessing(settings["image_size"], settings["val_resize_size"])
    view = view._replace(**old.get("preprocessing", {}))
    settings.update(interpolation=view.interpolation, mean=view.mean, std=view.std)

    log = log_from_folder(run_folder, old["step"])
    log["seconds"] = max(log["seconds"], old.get("seconds", 0))
    row, train_sums = old.get("row", {}), old.get("train_sums")
    is_logged = any(each["step"] == old["step"] for each in log["rows"])
    if row and not train_sums and not is_logged:  # its validation was cut short
        train_sums = [row["train_loss"], row.get("train_top1", 0) / 100, 0, 1]
    return {
        **old,
        "settings": settings,
        "preset": old.get("preset", {}),
        "trained_on": {
            "classes": old["classes"],
            "count": count,
            "digest": old.get("train_digest"),
        },
        "preprocessing": view._asdict(),
        "own_transform": False,
        "run_folder": old.get("run_folder"),
        "log": log,
        "optimizer_class": optimizer_class,
        "rate": row.get("lr", 0.0),
        "train_sums": train_sums,
        "skipped": (),
    }


def _version_1_settings(old: dict[str, Any], run_folder: Path) -> dict[str, Any]:
    """A stopped run's result.json has the flags. For a killed one, count its forward passes."""
    batches = old["loops"]["fit_loop"]["epoch_loop.batch_progress"]["total"]["ready"]
    passes = max(1, batches // old["step"])
    micro = max(1, old["settings"]["global_batch_size"] // (passes * ranks.world_size()))
    flags = read_result(run_folder).get("flags", {})
    if flags.get("device") != "ipu":
        flags.pop("precision", None)  # it is what "auto" chose for that machine
    names = {*values_of(Config(), FIXED, KEPT), "skip_bad_pictures"}
    flags = {name: value for name, value in flags.items() if name in names}
    return {"micro_batch_size": micro, "gradient_accumulation": passes, **flags, "val_fraction": 0}
