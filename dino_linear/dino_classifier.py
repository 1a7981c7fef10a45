"""A checkpoint's head on its backbone, for predict.py and export.py."""

from __future__ import annotations

from argparse import Namespace
from collections import OrderedDict

from torch import nn

from dino_backbone import check_flags
from dino_checkpoint import evaluation_flags, input_flags, recognise
from dino_flags import preprocessing_from
from dino_source import Source
from dino_weights import open_safely
from image_folder import Preprocessing
from plumbing import given_flags


def load_classifier(args: Namespace) -> tuple[nn.Module, list[str] | None, Preprocessing]:
    checkpoint = recognise(open_safely(args.checkpoint), args.checkpoint)
    args = Namespace(**{**vars(args), **evaluation_flags(checkpoint, given_flags(args))})
    source = Source(args)
    if not checkpoint["features"]:  # another script's head
        vars(args).update(source.published_flags())
    about = source.describe()
    vars(args).update(input_flags(args, checkpoint, about))
    check_flags(args, about)

    outputs, inputs = checkpoint["state_dict"]["weight"].shape
    head = nn.Linear(inputs, outputs)
    head.load_state_dict(checkpoint["state_dict"])
    model = nn.Sequential(OrderedDict(backbone=source.build(), head=head))
    return model, checkpoint["classes"], preprocessing_from(vars(args))
