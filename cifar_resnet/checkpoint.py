"""What a checkpoint contains, and how its weights and its optimizer are restored."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer

from common.accuracy import same_outputs
from common.locking import atomic_write, checked_load, on_cpu
from common.meters import log_from_folder, read_result

from data import normalise
from flags import UsageError
from model import evaluating

EXAMPLE = "cifar_resnet"
FORMAT_VERSION = 4
NAME = "checkpoint-instance-{}.pt"  # each rank writes its own, and a resume reads rank 0's
IPU_OPTIMIZER = "PopTorch's SGD"


@dataclass
class Checkpoint:
    """The run's whole state. The file contains these fields, `example` and `format_version`."""

    settings: dict[str, Any]  # the saved flags
    classes: list[str]
    widths: list[int]  # channels in each stage of the model, for other programs to read
    train_count: int
    train_digest: str | None  # a checksum of the training images and labels, to detect a change
    step: int = 0  # optimizer steps taken; the epoch and the next batch are computed from it
    state_dict: dict[str, Tensor] = field(default_factory=dict)
    fingerprint: dict[str, Tensor] | None = None  # see `take_fingerprint`
    optimizer: dict[str, Any] = field(default_factory=dict)
    scaler: dict[str, Any] = field(default_factory=dict)  # fp16's loss scale
    train_sums: list[float] | None = None  # the ScoreMeter's sums for the latest epoch
    log: dict[str, Any] = field(default_factory=dict)  # the rows of metrics.jsonl, and elapsed time


def write(state: Checkpoint, path: Path) -> None:
    with atomic_write(path) as file:
        content = {"example": EXAMPLE, "format_version": FORMAT_VERSION, **vars(state)}
        torch.save(on_cpu(content), file)


def read(path: Path) -> Checkpoint:
    content = checked_load(path)
    if content.get("example") != EXAMPLE:
        raise UsageError(f"{path} is not a checkpoint of {EXAMPLE}")
    try:
        if content["format_version"] > FORMAT_VERSION:
            raise UsageError(
                f"{path} has format {content['format_version']}, from a newer release; "
                "upgrade to read it"
            )
        if content["format_version"] < FORMAT_VERSION:
            content = upgrade(content, path)
        # If you add a field, give it a default, so that older checkpoints still load.
        names = {each.name for each in fields(Checkpoint)} & content.keys()
        names |= {"settings", "classes", "step", "state_dict", "fingerprint", "optimizer"}
        return Checkpoint(**{name: content[name] for name in names})
    except KeyError as error:
        raise UsageError(f"{path} is an incomplete checkpoint: it lacks {error}") from None


def upgrade(old: dict[str, Any], path: Path) -> dict[str, Any]:
    """Convert an older checkpoint to the current format. No other code handles older formats."""
    settings = {**old["settings"], "widths": list(old["widths"])}
    settings.pop("device_iterations", None)
    if "hurry" in settings:
        settings["lazy_validation"] = settings.pop("hurry")
    new: dict[str, Any] = {"train_digest": None, **old, "settings": settings, "fingerprint": None}
    if old["format_version"] <= 2:
        settings["tta"] = old["tta"]
        kind = IPU_OPTIMIZER if "ipu_state" in old["optimizer"] else "MuonSGD"
        new["optimizer"] = {"class": old.get("optimizer_class", kind), **old["optimizer"]}
        new["log"] = log_from_folder(path.parent, old["step"])
        new["log"]["seconds"] = old.get("seconds", new["log"]["seconds"])
    stopped = read_result(path.parent)
    if "epochs" not in settings and "flags" in stopped:  # format 1 saved them only in result.json
        settings["epochs"] = stopped["flags"]["epochs"]
    return new


# A checkpoint contains no code, so its weights may load into a model that computes something else,
# such as one with a different stride. To detect that, it stores a fingerprint: two synthetic test
# images and their logits. A model that loads the checkpoint must give the same logits, within 1%.


def take_fingerprint(model: nn.Module) -> dict[str, Tensor]:
    """Two synthetic images as smooth as photographs, one colour and one grey, and their logits."""
    patches = torch.rand(2, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    patches[1] = patches[1].mean(0)
    images = (255 * F.interpolate(patches, 32, mode="bilinear")).byte()
    return {"images": images, "logits": _logits(model, images)}


def restore_weights(state: Checkpoint, model: nn.Module) -> None:
    advice = (
        "Use the scripts and model flags that wrote the checkpoint, without later edits."
        " With the vision-recipes command, pass their folder as --code FOLDER."
    )
    try:
        model.load_state_dict(state.state_dict)
    except RuntimeError as error:
        cause = str(error).splitlines()[-1].strip()[:160]
        raise UsageError(
            f"the checkpoint's weights do not fit the model from create_model: {cause}\n{advice}"
        ) from error
    if state.fingerprint:
        logits = _logits(model, state.fingerprint["images"])
        if not all(map(same_outputs, logits, state.fingerprint["logits"])):
            raise UsageError(
                f"create_model and normalise do not reproduce the checkpoint's outputs.\n{advice}"
            )


@torch.no_grad()
def _logits(model: nn.Module, images: Tensor) -> Tensor:
    with evaluating(model):
        logits = model(normalise(images.to(next(model.parameters()).device))).cpu()
    if not all(tensor.isfinite().all() for tensor in [logits, *model.parameters()]):
        raise UsageError("the weights or their outputs are not finite; lower --lr")
    return logits


def restore_optimizer(saved: dict[str, Any], optimizer: Optimizer) -> None:
    own_groups, saved_groups = optimizer.param_groups, saved.get("param_groups", [])
    own_sizes = [len(group["params"]) for group in own_groups]
    saved_sizes = [len(group["params"]) for group in saved_groups]
    if (type(optimizer).__name__, own_sizes) != (saved["class"], saved_sizes):
        raise UsageError(
            f"cannot resume: the run used {saved['class']}, and create_optimizer now returns a "
            "different optimizer or different parameter groups.\n"
            "Undo the edit, or choose another --output for a new run."
        )
    not_restored = {"lr", "fused", "capturable"}  # other settings come from the checkpoint
    groups = [
        {**own, **{key: value for key, value in group.items() if key not in not_restored}}
        for own, group in zip(own_groups, saved_groups)
    ]
    optimizer.load_state_dict({"state": saved["state"], "param_groups": groups})
    # A fused optimizer needs its state in the weight's memory layout, which may have changed.
    for weight, values in optimizer.state.items():
        for name, value in values.items():
            if torch.is_tensor(value) and value.ndim == 4 and value.shape == weight.shape:
                values[name] = torch.empty_like(weight).copy_(value)
