"""The model, class names and preprocessing that predict.py and export.py work with."""

from __future__ import annotations

import runpy
from argparse import Namespace
from pathlib import Path

import torch
from torch import nn
from torchvision import models

from elastic_architectures import build_arch
from elastic_checkpoint import read_checkpoint, saved_preprocessing
from elastic_flags import Config, build_parser, parse_with_defaults
from elastic_model import load_pretrained
from elastic_settings import evaluation_values, new_run_values
from elastic_start import restore
from elastic_weight_sources import HUB_FILES, fetch_weights
from image_folder import Preprocessing
from plumbing import UsageError

Classifier = tuple[nn.Module, list[str] | None, Preprocessing]
IMAGENET_CLASSES = models.ResNet18_Weights.DEFAULT.meta["categories"]


def load_classifier(flags: Namespace) -> Classifier:
    """From a checkpoint, or from published weights by their name or folder."""
    path = flags.checkpoint
    is_checkpoint = path.is_file() and path.name not in HUB_FILES
    load = _from_checkpoint if is_checkpoint else _from_published_weights
    model, classes, preprocessing = load(flags)
    print(f"preprocessing: {preprocessing}")
    return model, classes, preprocessing


def _from_checkpoint(flags: Namespace) -> Classifier:
    checkpoint = read_checkpoint(flags.checkpoint)
    if shape := checkpoint.get("own_input_shape"):
        checkpoint["preprocessing"] = _guess(saved_preprocessing(checkpoint), shape)._asdict()
    train = runpy.run_path(str(Path(__file__).with_name("train.py")))  # for its seams
    args = _with_preprocessing_flags(train["parse_args"](["."]), flags)
    vars(args).update(evaluation_values(args, checkpoint))
    sample = torch.zeros(2, 3, args.image_size, args.image_size)
    model = restore(train["create_model"], args, checkpoint, sample, say=lambda _: None)
    return model, checkpoint["classes"], args.preprocessing


def _guess(saved: Preprocessing, shape: list[int]) -> Preprocessing:
    """For a run whose create_datasets had transforms of its own, which gave this shape."""
    channels, height, width = shape
    if channels != 3 or height != width:
        raise UsageError(
            f"create_datasets gave this model images of shape {shape}, and only square RGB "
            "ones can be prepared here"
        )
    print(
        "warning: a checkpoint cannot hold the transforms of create_datasets. If they differ from "
        "the preprocessing below, give --resize, --interpolation, --mean and --std"
    )
    return saved.with_size(height)


def _from_published_weights(flags: Namespace) -> Classifier:
    args = _with_preprocessing_flags(parse_with_defaults(build_parser(None), ["."]), flags)
    pretrained = fetch_weights(flags.checkpoint.as_posix(), args.arch)
    if not pretrained.arch:
        raise UsageError(f"{pretrained.name} has no config.json of timm to name its architecture")
    if not pretrained.outputs:
        raise UsageError(f"{pretrained.name} has no classes; fine-tune it with train.py --weights")
    classes = pretrained.classes or [str(output) for output in range(pretrained.outputs)]
    if not pretrained.classes and pretrained.outputs == len(IMAGENET_CLASSES):
        print(f"note: taking the 1,000 classes of {pretrained.name} for ImageNet's")
        classes = IMAGENET_CLASSES
    vars(args).update(new_run_values(args, pretrained))
    model = build_arch(args, len(classes))
    if load_pretrained(model, pretrained, args.image_size, classes, say=lambda _: None):
        raise UsageError(f"{pretrained.name} has no head for its {len(classes):,} classes")
    return model, classes, args.preprocessing


def _with_preprocessing_flags(defaults: Config, flags: Namespace) -> Config:
    """train.py's defaults, which its seams expect, with the flags that this script shares."""
    overrides = {name: getattr(flags, name, None) for name in Preprocessing._fields}
    return Config(**{**vars(defaults), **overrides})
