"""Try each method in turn, print how it does, and write the first that holds."""

from __future__ import annotations

import argparse
import json
import math
import timeit
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from vision_recipes.ship.exports import Export, open_session, read_export
from vision_recipes.ship.familiar_output import take_off
from vision_recipes.ship.onnx_graphs import serialize

from . import files, graphs
from .familiarity import Familiarity
from .methods import candidates
from .samples import Sample, choose_images, list_images
from .verdict import Answers, Loss

MIN_IMAGES = 50  # with fewer, one image is worth more than the default --max-drop
ROW = "{:14}{:>7}{:>7}{:>9}{:>10}{:>11}  {}"


class Trial(NamedTuple):
    method: str
    summary: str
    content: bytes
    excesses: list[Loss]  # the largest first

    def holds(self) -> bool:
        return all(loss.may_be_chance for loss in self.excesses)


def quantize(args: argparse.Namespace) -> None:
    if not args.max_drop >= 0:
        raise ValueError(f"--max-drop must be at least 0, not {args.max_drop:g}")
    if args.val_fraction is not None and not 0 <= args.val_fraction < 1:
        raise ValueError(f"--val-fraction must be at least 0 and below 1, not {args.val_fraction}")
    export, content = read_export(args.model), args.model.read_bytes()
    if graphs.quantized_metadata(content) is not None:
        raise ValueError(f"{args.model} is already quantized; name the export that it came from")
    files.check_output(args.output, export.description)

    calibration, judges = read_samples(args, export)
    chosen = choose(run_trials(export, content, calibration, judges, args))
    files.save(args.output, chosen.content, export.description)
    print(chosen.summary)
    for loss in chosen.excesses:
        print(f"note: {loss.description}, which chance can explain on so few images")
    print(f"wrote {args.output} and {args.output.with_suffix('.json')}")


def read_samples(args: argparse.Namespace, export: Export) -> tuple[Sample, Sample]:
    train, val = list_images(args.data.expanduser(), export, args.val_fraction)
    calibration, judges = (
        Sample(entries, export.view, args.skip_bad_images) for entries in choose_images(train, val)
    )
    count = len(judges.entries)
    if not calibration.entries:
        raise ValueError(f"{args.data} has no readable training image to calibrate on")
    if count < MIN_IMAGES and count * args.max_drop < 100:
        raise ValueError(
            f"{args.data} leaves {count} images to judge a quantized model by, and so few prove "
            f"nothing; it takes {MIN_IMAGES}, so name a folder with more images"
        )
    validating = sum(entry.is_validation for entry in judges.entries)
    print(
        f"calibrating on {len(calibration.entries):,} training images; judging by "
        f"{validating:,} validation images and {count - validating:,} other training images"
    )
    return calibration, judges


def run_trials(
    export: Export, content: bytes, calibration: Sample, judges: Sample, args: argparse.Namespace
) -> Iterator[Trial]:
    """Make and judge one candidate after another, and print a row of the table for each."""
    labels = np.array([entry.class_name for entry in judges.entries])
    is_validation = np.array([entry.is_validation for entry in judges.entries])
    metadata = {
        "description": export.description,
        "training_sets": json.dumps(export.training_sets),
    }
    original = answer(export, judges)
    print(ROW.format("", "MB", "speed", "top-1", "balanced", "agreement", "").rstrip())
    answers = Answers(labels, original, original, is_validation)
    print_row("original", content, 1, answers, "")

    network = graphs.parse(content)
    familiar = take_off(network)
    reference = familiar and Familiarity(familiar, network, judges)
    for method, explanation, model in candidates(network, calibration):
        verdicts_changed = []
        if reference:
            model, loss = reference.carry_over(model)
            verdicts_changed = [loss]
        model.producer_name = graphs.PRODUCER
        smaller = serialize(model, metadata)
        candidate = replace(export, session=open_session(smaller, args.output))
        answers = replace(answers, quantized=answer(candidate, judges))
        before, after = (seconds_per_image(each, judges) for each in (export, candidate))
        excesses = answers.excesses(args.max_drop, verdicts_changed)
        remark = excesses[0].description if excesses else ""
        print_row(method, smaller, before / after, answers, remark)
        summary = (
            f"chose {method}: {explanation}\nit is {len(content) / len(smaller):.1f}x smaller, "
            f"and an image takes {1000 * after:.2f} ms here, against {1000 * before:.2f}"
        )
        yield Trial(method, summary, smaller, excesses)


def choose(trials: Iterator[Trial]) -> Trial:
    """The first within --max-drop, or else the nearest of those that only chance excuses."""
    others = []
    for trial in trials:
        if not trial.excesses:
            return trial
        others.append(trial)
    others.sort(key=lambda trial: trial.excesses[0].max_drop)
    if excused := [trial for trial in others if trial.holds()]:
        return excused[0]
    method, loss = others[0].method, others[0].excesses[0]
    enough = math.ceil(10 * loss.max_drop) / 10
    raise ValueError(
        f"no method holds, so nothing is written. With the best, {method}, {loss.description}.\n"
        f"Ship the original, or accept that with --max-drop {enough:g}. "
        "A model that is trained further is surer of its answers, so rounding changes fewer."
    )


def answer(export: Export, sample: Sample) -> np.ndarray:
    """The name of the likeliest class for each image."""
    model, names = export.as_model(), []
    for pixels in tqdm(sample, "judging", leave=False, disable=None, unit="batch"):
        names += [prediction.classes[0] for prediction in model.predict_pixels(pixels, 1)]
    return np.array(names)


def seconds_per_image(export: Export, sample: Sample) -> float:
    """The best of a few passes, which leaves out most of other programs' load."""
    pixels = next(iter(sample))
    passes = timeit.repeat(lambda: export.run("logits", pixels), number=1, repeat=5)
    return min(passes) / len(pixels)


def print_row(name: str, content: bytes, speed: float, answers: Answers, remark: str) -> None:
    scores = ["-", "-"]
    if answers.is_validation.any():
        scores = [f"{score:.2%}" for score in answers.accuracies()]
    costs = [f"{len(content) / 1e6:.1f}", f"{speed:.1f}x"]
    row = ROW.format(name, *costs, *scores, f"{answers.agreement():.1%}", remark)
    print(row.rstrip(), flush=True)
