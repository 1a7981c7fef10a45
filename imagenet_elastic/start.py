"""From the typed flags to a Config, a model and a state: for a new run, a resume or an evaluation.

A Config is frozen. Where the model or the machine decides a value, a function here returns a copy.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from common.meters import say

import checkpoint
import plumbing
import ranks
import weights
from checkpoint import Checkpoint
from data import Data, describe_augmentation
from flags import NEW_HEAD_LR_FACTOR, TALL, Config, resolve
from harness import choose_memory_format
from image_files import Preprocessing, median_aspect
from image_folder import follows, val_digest
from model import batch_norms, build_arch, is_timms, name_of, timm_config
from plumbing import FIXED, KEPT, UsageError
from weight_files import HUB_FILES
from weights import Pretrained

CreateModel = Callable[[Config, int], nn.Module]

# The Config


def new_config(typed: dict[str, Any]) -> tuple[Config, Pretrained | None]:
    """For a new run. The --weights are fetched here, as they bring flags of their own."""
    pretrained = weights.fetch(typed["weights"], typed) if typed.get("weights") else None
    source = plumbing.known_values(Config, pretrained.flags if pretrained else {})
    arch = typed.get("arch", source.get("arch", Config.arch))
    if source.get("timm_options") is None and is_timms(arch):
        source = weights.timm_preprocessing(timm_config(arch), typed) | source
        source["timm_options"] = {}
    if pretrained and "whole_image" not in typed:
        resize = typed.get("resize", source.get("resize"))
        if resize == 0 or ("resize" not in typed and median_aspect(typed["data"]) > TALL):
            source |= {"whole_image": True, "resize": 0}
    return resolve(typed, source, ranks.world_size()), pretrained


def resumed_config(typed: dict[str, Any], saved: Checkpoint) -> tuple[Config, None]:
    if saved.classes is None:  # the original example's checkpoint holds no recipe
        return resolve(typed, saved.settings, ranks.world_size()), None
    epochs = saved.settings["epochs"]
    if typed.get("epochs", epochs) < epochs:
        raise UsageError(
            f"cannot resume: the run was started with --epochs {epochs}, not {typed['epochs']}.\n"
            "The epochs may only rise. For a new run, choose another --output."
        )
    values = plumbing.resumed(Config, saved.settings, typed)
    return Config(**values, trained_on=saved.trained_on), None


def evaluation_config(typed: dict[str, Any], saved: Checkpoint) -> Config:
    recipe = plumbing.inherited(Config, saved.settings)
    return resolve(typed, {**recipe, "trained_on": saved.trained_on})


def result_if_finished(
    args: Config, typed: dict[str, Any], saved: Checkpoint, data: Data, code: str
) -> dict[str, Any] | None:
    """The result of a run with no step left, unless this command asks for another run."""
    total_steps = args.epochs * data.steps_per_epoch
    left_out = [name for name in saved.typed if name not in typed]
    if args.batch_size != saved.settings.get("batch_size", args.batch_size):
        left_out.append("batch_size")
    if saved.step >= total_steps and left_out and not args.resume:
        raise UsageError(
            f"{args.output} holds a finished run, whose --{left_out[0].replace('_', '-')} this "
            "command lacks; choose another --output for a new run"
        )
    digests = code, val_digest(data.val_set)
    return plumbing.finished_result(args.output, saved.step, total_steps, args.max_steps, *digests)


# The model


def new_model(
    create_model: CreateModel,
    args: Config,
    typed: dict[str, Any],
    pretrained: Pretrained | None,
    data: Data,
) -> tuple[nn.Module, Config]:
    torch.manual_seed(args.seed)
    model = create_model(args, len(data.classes))
    if pretrained:
        new_rows = weights.load_pretrained(model, pretrained, data.classes, args)
        rates_are_ours = typed.keys().isdisjoint({"lr", "head_lr_factor"})
        if new_rows and args.optimizer == "adamw" and rates_are_ours:
            args = replace(args, head_lr_factor=NEW_HEAD_LR_FACTOR)
    return model, args


def restored_model(create_model: CreateModel, args: Config, saved: Checkpoint) -> nn.Module:
    if saved.classes is None:
        say(
            "note: this checkpoint has 1,000 outputs and no class names; its head is kept, "
            "with the sorted class folders as its first outputs"
        )
    torch.manual_seed(args.seed)
    model = create_model(args, saved.model["outputs"])
    state_dict = saved.state_dict
    if args.image_size != saved.preprocessing["image_size"]:
        state_dict = weights.adapt(model, state_dict, args.image_size)
    weights.load_strictly(model, state_dict, "the checkpoint")
    return model


def fit_to_machine(model: nn.Module, args: Config, data: Data) -> Config:
    """Move the model to the device, set its layers' modes, and settle "auto" in the flags."""
    model.to(data.device)
    choose_memory_format(model, data.sample, len(data.classes))
    if args.freeze_bn:
        for norm in batch_norms(model):
            norm.eval()
    if data.device.type == "cuda":
        torch.backends.cudnn.benchmark = True
    precision = plumbing.choose_precision(args.precision, data.device, model)
    return replace(args, device=data.device.type, precision=precision)


# The state


def state_to_train(
    args: Config, typed: dict[str, Any], saved: Checkpoint | None, data: Data, model: nn.Module
) -> Checkpoint:
    """What the run's checkpoints will say. The Trainer adds the tensors, and moves the step on."""
    description: dict[str, Any] = {
        "settings": plumbing.values_of(args, FIXED, KEPT),
        "classes": data.classes,
        "trained_on": data.record,
        "preprocessing": args.preprocessing._asdict(),
        "own_transform": not follows(data.val_set, args.preprocessing),
    }
    if saved:
        data.train.skipped.update(saved.skipped)
        step = max(saved.step, saved.epochs_done * data.steps_per_epoch)  # the original has no step
        return replace(saved, **description, step=step)
    recipe = plumbing.values_of(args, FIXED).keys() | {"epochs", "batch_size"}
    return Checkpoint(
        **description,
        typed=[name for name in typed if name in recipe],
        model={"arch": name_of(model), "outputs": len(data.classes)},
        state_dict={},
        optimizer=None,
        step=0,
    )


def announce(args: Config, data: Data, state: Checkpoint) -> None:
    say(f"device {args.device}, precision {args.precision}, processes {ranks.world_size()}")
    if args.evaluate:
        say(f"evaluating {args.evaluate} on {len(data.val_set):,} images")
    else:
        say(
            f"{state.model['arch']}: epochs {args.epochs}, global batch {args.global_batch_size}, "
            f"learning rate {args.lr:g}\n"
            f"{len(data.train_set):,} training and {len(data.val_set):,} validation images "
            f"in {len(data.classes)} classes\n"
            f"augmentation: {describe_augmentation(data.train_set, args)}"
        )
    say(
        f"preprocessing: {'that of create_datasets' if state.own_transform else args.preprocessing}"
    )
    if state.step and not args.evaluate:
        say(f"resuming {args.output} at step {state.step}")


# For predict.py and export.py


def load_classifier(
    create_model: CreateModel, path: Path, typed: dict[str, Any], code: str
) -> tuple[nn.Module, list[str] | None, Preprocessing]:
    if path.is_file() and path.name not in HUB_FILES:
        saved = checkpoint.read(path)
        plumbing.check_before_predicting(saved, bool(typed), code)
        args = evaluation_config(typed, saved)
        model, classes = restored_model(create_model, args, saved), saved.classes
    else:
        args, model, classes = _published_classifier(path.as_posix(), typed)
    say(f"preprocessing: {args.preprocessing}")
    return model, classes, args.preprocessing


def _published_classifier(name: str, typed: dict[str, Any]) -> tuple[Config, nn.Module, list[str]]:
    found = weights.fetch(name, typed)
    if "arch" not in found.flags:
        raise UsageError(f"{name} has no config.json of timm to name its architecture")
    if not found.outputs:
        raise UsageError(f"{name} has no classes; fine-tune it with train.py --weights")
    classes = found.classes or [str(output) for output in range(found.outputs)]
    if not found.classes and found.outputs == len(weights.IMAGENET_CLASSES):
        say(f"note: taking the 1,000 classes of {name} for ImageNet's")
        classes = weights.IMAGENET_CLASSES
    args = resolve(typed, plumbing.known_values(Config, found.flags))
    model = build_arch(args, len(classes))
    state_dict = weights.adapt(model, found.state_dict, args.image_size)
    weights.load_strictly(model, state_dict, name)
    return args, model, classes
