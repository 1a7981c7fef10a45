"""From the typed flags to a Config, a backbone and a state: for a new run, a resume or a score.

A Config is frozen. Where the weights, the data or the machine decide a value, a function here
returns a copy. train_ipu.py starts in the same way, so this file runs on Python 3.8.
"""

from __future__ import annotations

import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor, nn

from common.locking import run_folder
from common.meters import Log, say

import checkpoint
import model
import plumbing
import weights
from checkpoint import Checkpoint
from data import Data
from flags import (
    BASE_BATCH,
    RUNS,
    TALL,
    UNEVEN,
    WEIGHTS_FLAGS,
    Config,
    global_batch_size,
    resolve,
    spelt_out,
)
from image_files import Preprocessing, median_aspect
from image_folder import copies_in, data_digest, follows, val_digest
from model import About, Backbone
from plumbing import FIXED, KEPT, UsageError
from published import published_flags

# The run folder


def checked(typed: dict[str, Any]) -> dict[str, Any]:
    """The flags of a command line, once it is clear what they ask for."""
    if "data_path" not in typed:
        raise UsageError("name the folder of images with --data DIR")
    if typed.get("evaluate") and typed.get("resume"):
        raise UsageError("--evaluate and --resume exclude each other")
    if typed.get("split") == "test" and not typed.get("evaluate"):
        raise UsageError("--split test is for --evaluate; training validates on val/")
    return spelt_out(typed)


@contextmanager
def claimed_folder(typed: dict[str, Any]) -> Iterator[tuple[Path, Checkpoint | None]]:
    """Lock the run folder. Gives it with the checkpoint to resume or to evaluate, if any."""
    resume = typed.get("resume", False)
    with run_folder(typed.get("output"), RUNS, checkpoint.NAME, resume, checkpoint.EXAMPLE) as path:
        if not resume:  # an attempt that saved nothing may have left records of bad images
            for record in path.glob(f"unreadable/{'[0-9a-f]' * 16}.json"):
                record.unlink()
        file = path / checkpoint.NAME if resume else typed.get("evaluate")
        yield path, checkpoint.read(file) if file else None


class Transcript:
    """Stands in for standard output, and also writes to the file that --log names."""

    def __init__(self, console: TextIO, file: TextIO) -> None:
        self.console, self.file = console, file

    def __getattr__(self, name: str) -> Any:
        return getattr(self.console, name)

    def write(self, text: str) -> int:
        self.file.write(text)
        return self.console.write(text)


@contextmanager
def open_log(
    args: Config, state: Checkpoint, code: str, device: torch.device, writes: bool
) -> Iterator[Log]:
    saved = {"code": state.log.get("code", [])} if args.evaluate else state.log
    folder = args.output if writes else None
    with ExitStack() as stack:
        if folder:
            file = (folder / args.log).open("a", buffering=1, encoding="utf-8", errors="replace")
            transcript: Any = Transcript(sys.stdout, stack.enter_context(file))
            stack.enter_context(redirect_stdout(transcript))
        flags = plumbing.values_of(args)
        yield stack.enter_context(Log(checkpoint.EXAMPLE, folder, flags, code, device, saved))


# The Config. `own` is what create_backbone returned.


def own_backbone(create_backbone: Callable[[], nn.Module | None]) -> nn.Module | None:
    torch.manual_seed(0)  # a random backbone is then the same in every run
    return create_backbone()


def configure(
    typed: dict[str, Any], saved: Checkpoint | None, own: nn.Module | None, processes: int = 1
) -> Config:
    if saved is None:
        return new_config(typed, own, processes)
    if typed.get("resume"):
        return resumed_config(typed, saved, processes)
    return evaluation_config(typed, saved, own)


def new_config(typed: dict[str, Any], own: nn.Module | None, processes: int = 1) -> Config:
    """For a new run. The weights are fetched here, as they bring flags of their own."""
    typed = _naming_weights(typed, {})
    source = _flags_of_backbone(typed, own)
    view_is_ours = typed.keys().isdisjoint({"resize", "whole_image"})
    if view_is_ours and median_aspect(typed["data_path"]) > TALL:
        source["resize"] = 0
    return resolve(typed, source, processes)


def resumed_config(typed: dict[str, Any], saved: Checkpoint, processes: int) -> Config:
    if saved.optimizer is None:
        raise UsageError("cannot resume: the checkpoint holds no optimizer")
    values = plumbing.resumed(Config, saved.settings, _naming_weights(typed, saved.backbone))
    if typed.keys() & {"batch_size", "ga"} and "global_batch_size" not in typed:
        before, now = values["global_batch_size"], global_batch_size(values, processes)
        if before != now:
            raise UsageError(f"cannot resume: the run has a global batch of {before}, not {now}")
    return Config(**values, trained_on=saved.trained_on)


def evaluation_config(typed: dict[str, Any], saved: Checkpoint, own: nn.Module | None) -> Config:
    if not (saved.backbone or own is not None or "pretrained_weights" in typed):
        raise UsageError("this head does not name its backbone; give --pretrained_weights")
    typed = {**_naming_weights(typed, saved.backbone), "num_labels": len(saved.state_dict["bias"])}
    recipe = plumbing.inherited(Config, saved.settings)
    if not recipe:  # another script's head: load_backbone tells its blocks by its width
        recipe = {**_flags_of_backbone(typed, own), "n_last_blocks": 0}
    return resolve(typed, {**recipe, "trained_on": saved.trained_on})


def _naming_weights(typed: dict[str, Any], backbone: dict[str, Any]) -> dict[str, Any]:
    """The typed flags, with the weights of the checkpoint's `backbone` unless they name others."""
    values = {**{name: backbone[name] for name in WEIGHTS_FLAGS if name in backbone}, **typed}
    name = values.get("pretrained_weights", Config.pretrained_weights)
    return {**values, "pretrained_weights": weights.absolute(name)}


def _flags_of_backbone(typed: dict[str, Any], own: nn.Module | None) -> dict[str, Any]:
    if own is not None:
        return {"n_last_blocks": 1}
    return published_flags(typed["pretrained_weights"], typed)


def fit_to_data(args: Config, data: Data) -> Config:
    """Settle the head's outputs, and whether the classes are balanced."""
    outputs = args.num_labels or len(data.classes)
    if outputs < len(data.classes):
        raise UsageError(f"--num_labels {outputs} is below {len(data.classes)} classes")
    if outputs > len(data.classes):
        say(f"note: the sorted classes are the first of the head's {outputs} outputs")
    balance = args.balance_classes
    if balance is None and not args.evaluate:
        _, counts = data.train_labels.unique(return_counts=True)
        balance = bool(counts.max() > UNEVEN * counts.min())
    return replace(args, num_labels=outputs, balance_classes=balance)


def fit_to_machine(args: Config, device: torch.device) -> Config:
    precision = plumbing.choose_precision(args.precision, device)
    return replace(args, device=device.type, precision=precision)


# The backbone and the head


def load_backbone(
    args: Config, own: nn.Module | None, saved: Checkpoint | None
) -> tuple[Config, Backbone]:
    """The frozen backbone, on the CPU. It must be the one that a `saved` head was trained on."""
    if own is not None:
        network, about = model.own_network(own, args)
    else:
        file = weights.locate(args.pretrained_weights)
        if args.timm_model:
            network, about = model.timm_network(weights.read_file(file), args)
        else:
            network, about = model.dino_network(weights.read_vit(file, args.checkpoint_key), args)
    if saved and saved.backbone.get("digest", about.digest) != about.digest:
        source = "create_backbone" if own is not None else args.pretrained_weights
        raise UsageError(f"the head was trained on other weights than {source} now holds")
    inputs = saved.state_dict["weight"].shape[1] if saved else 0
    if not args.n_last_blocks:
        parts = inputs // about.width
        # The published heads: DINO's of ViT-B has two parts, and DINOv2's have two or five.
        patch_mean = args.patch_mean or parts == 2 or (parts == 5 and about.version == 2)
        args = replace(args, n_last_blocks=max(1, parts - patch_mean), patch_mean=patch_mean)
    backbone = Backbone(network, about, args)
    if saved and inputs != backbone.width:
        raise UsageError(
            f"the head takes {inputs} features, not {backbone.width}; "
            "check --pretrained_weights, --n_last_blocks and --patch-mean"
        )
    return args, backbone


def first_head(args: Config, width: int, saved: dict[str, Tensor] | None = None) -> nn.Linear:
    """The `saved` head, or else DINO's start: small random weights, and no bias."""
    head = nn.Linear(width, args.num_labels)
    if saved:
        plumbing.load_weights(head, saved, "the checkpoint's head does not fit")
    else:
        draws = torch.Generator().manual_seed(args.seed)
        head.weight.data = 0.01 * torch.randn(args.num_labels, width, generator=draws)
        head.bias.data.zero_()
    return head


# The state


def state_to_train(args: Config, saved: Checkpoint | None, data: Data, about: About) -> Checkpoint:
    """What the run's checkpoints will say. The Trainer adds the tensors, and moves the step on."""
    description: dict[str, Any] = {
        "settings": plumbing.values_of(args, FIXED, KEPT),
        "classes": data.classes,
        "trained_on": data.record,
        "backbone": {**about._asdict(), **{name: getattr(args, name) for name in WEIGHTS_FLAGS}},
        "features": args.features,
        "own_transform": not follows(data.val_set, args.preprocessing),
    }
    if saved:
        return replace(saved, **description)
    return Checkpoint(**description, state_dict={}, optimizer=None, chosen_lr=args.lr, step=0)


def result_if_finished(
    args: Config, saved: Checkpoint, data: Data, code: str
) -> dict[str, Any] | None:
    total, digests = args.epochs * data.steps_per_epoch, (code, val_digest(data.val_set))
    return plumbing.finished_result(args.output, saved.step, total, args.max_steps, *digests)


def backbone_name(backbone: Backbone) -> str:
    if backbone.about.sample_output:
        return f"create_backbone's {type(backbone.network).__name__}"
    path = Path(backbone.args.pretrained_weights)
    return path.name if path.is_absolute() else backbone.args.pretrained_weights


def announce(
    args: Config, processes: int, data: Data, backbone: Backbone, state: Checkpoint
) -> None:
    about = backbone.about
    inputs = "pooled output"
    if about.version or args.n_last_blocks > 1 or args.patch_mean:
        inputs = f"patch {about.patch_size}, class tokens {args.n_last_blocks}"
        inputs += ", and the patch mean" if args.patch_mean else ""
    say(
        f"device {args.device}, precision {args.precision}, processes {processes}\n"
        f"{backbone_name(backbone)}: width {about.width}, {inputs}\n"
        f"preprocessing: {'that of create_datasets' if state.own_transform else args.preprocessing}"
    )
    if args.evaluate:
        say(f"evaluating {args.evaluate} on {len(data.val_set):,} images")
        return
    rate = state.chosen_lr
    peak = "to be chosen" if rate is None else f"{rate * args.global_batch_size / BASE_BATCH:g}"
    say(
        f"linear probe: epochs {args.epochs}, global batch {args.global_batch_size}, "
        f"learning rate {peak}\n"
        f"{len(data.train_set):,} training and {len(data.val_set):,} validation images "
        f"in {len(data.classes)} classes"
    )
    if args.augment:
        say(f"augmentation: {' '.join(str(data.train_set.transform).split())}")
    if args.balance_classes:
        say("note: every class counts equally in the loss; --no-balance-classes turns that off")
    if state.step:
        say(f"resuming {args.output} at step {state.step}")


def run_details(backbone: Backbone, data: Data, state: Checkpoint) -> dict[str, Any]:
    """What result.json says about the run on every back end."""
    return {
        "model": f"linear head on {backbone_name(backbone)}",
        "step": state.step,
        "data_digest": data_digest(state.trained_on),
        "val_digest": val_digest(data.val_set),
        "unscored_copies": copies_in(data.val_set),
    }


# For predict.py and export.py


def load_classifier(
    own: nn.Module | None, path: Path, typed: dict[str, Any], code: str
) -> tuple[nn.Module, list[str] | None, Preprocessing]:
    saved = checkpoint.read(path)
    is_typed = not typed.keys().isdisjoint({"whole_image", *Preprocessing._fields})
    plumbing.check_before_predicting(saved, is_typed, code)
    args, backbone = load_backbone(evaluation_config(spelt_out(typed), saved, own), own, saved)
    say(f"preprocessing: {args.preprocessing}")
    head = first_head(args, backbone.width, saved.state_dict)
    return (
        nn.Sequential(OrderedDict(backbone=backbone, head=head)),
        saved.classes,
        args.preprocessing,
    )
