"""`vision-recipes quantize`: try each method in turn, and write the first that is good enough.

samples.py chooses the images, methods.py makes the candidate models, and verdict.py has the limits
that a candidate must stay within. The method is chosen on the validation images, so its score there
is slightly optimistic.
"""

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
from vision_recipes.ship.familiar_output import remove_familiar_output
from vision_recipes.ship.onnx_graphs import serialize

from . import files, graphs
from .familiarity import Familiarity
from .methods import candidates
from .samples import Sample, choose_images, list_images
from .verdict import Answers, Drop

MIN_IMAGES = 50  # with fewer, a single wrong answer exceeds the default --max-drop
ROW = "{:14}{:>7}{:>7}{:>9}{:>10}{:>11}  {}"


class Trial(NamedTuple):
    method: str
    summary: str
    content: bytes
    violations: list[Drop]  # the drops that exceed their limit, the largest first

    def is_acceptable(self) -> bool:
        return all(drop.may_be_chance for drop in self.violations)


def quantize(args: argparse.Namespace) -> None:
    if not args.max_drop >= 0:
        raise ValueError(f"--max-drop must be at least 0, not {args.max_drop:g}")
    if args.val_fraction is not None and not 0 <= args.val_fraction < 1:
        raise ValueError(f"--val-fraction must be at least 0 and below 1, not {args.val_fraction}")
    export, content = read_export(args.model), args.model.read_bytes()
    if graphs.quantized_metadata(content) is not None:
        raise ValueError(f"{args.model} is already quantized; name the export that it came from")
    files.check_output(args.output, export.description)

    calibration, evaluation = read_samples(args, export)
    chosen = choose(run_trials(export, content, calibration, evaluation, args))
    files.save(args.output, chosen.content, export.description)
    print(chosen.summary)
    for drop in chosen.violations:
        print(f"note: {drop.description}, which chance can explain on so few images")
    print(f"wrote {args.output} and {args.output.with_suffix('.json')}")


def read_samples(args: argparse.Namespace, export: Export) -> tuple[Sample, Sample]:
    train, val = list_images(args.data.expanduser(), export, args.val_fraction)
    calibration, evaluation = (
        Sample(entries, export.view, args.skip_bad_images) for entries in choose_images(train, val)
    )
    count = len(evaluation.entries)
    if not calibration.entries:
        raise ValueError(f"{args.data} has no readable training image to calibrate on")
    if count < MIN_IMAGES and count * args.max_drop < 100:
        raise ValueError(
            f"{args.data} leaves too few images to check a quantized model: {count}, where "
            f"{MIN_IMAGES} are needed; name a folder with more images"
        )
    validating = sum(entry.is_validation for entry in evaluation.entries)
    print(
        f"calibrating on {len(calibration.entries):,} training images; judging by "
        f"{validating:,} validation images and {count - validating:,} other training images"
    )
    return calibration, evaluation


def run_trials(
    export: Export,
    content: bytes,
    calibration: Sample,
    evaluation: Sample,
    args: argparse.Namespace,
) -> Iterator[Trial]:
    """Make and judge one candidate after another, and print a row of the table for each."""
    labels = np.array([entry.class_name for entry in evaluation.entries])
    is_validation = np.array([entry.is_validation for entry in evaluation.entries])
    metadata = {
        "description": export.description,
        "training_sets": json.dumps(export.training_sets),
    }
    original = answer(export, evaluation)
    print(ROW.format("", "MB", "speed", "top-1", "balanced", "agreement", "").rstrip())
    answers = Answers(labels, original, original, is_validation)
    print_row("original", content, 1, answers, "")

    network = graphs.parse(content)
    familiar = remove_familiar_output(network)
    reference = familiar and Familiarity(familiar, network, evaluation)
    for method, explanation, model in candidates(network, calibration):
        familiar_drops = []
        if reference:
            model, drop = reference.carry_over(model)
            familiar_drops = [drop]
        model.producer_name = graphs.PRODUCER
        smaller = serialize(model, metadata)
        candidate = replace(export, session=open_session(smaller, args.output))
        answers = replace(answers, quantized=answer(candidate, evaluation))
        before, after = (seconds_per_image(each, evaluation) for each in (export, candidate))
        violations = answers.violations(args.max_drop, familiar_drops)
        remark = violations[0].description if violations else ""
        print_row(method, smaller, before / after, answers, remark)
        summary = (
            f"chose {method}: {explanation}\nit is {len(content) / len(smaller):.1f}x smaller, "
            f"and an image takes {1000 * after:.2f} ms here, against {1000 * before:.2f}"
        )
        yield Trial(method, summary, smaller, violations)


def choose(trials: Iterator[Trial]) -> Trial:
    """The first trial within all limits, or else the best whose excess may be due to chance.

    In a class of three images, one changed answer moves the recall by 33 points and shows nothing
    about the model. That alone should not make the command fail.
    """
    others = []
    for trial in trials:
        if not trial.violations:
            return trial
        others.append(trial)
    others.sort(key=lambda trial: trial.violations[0].max_drop)
    if excused := [trial for trial in others if trial.is_acceptable()]:
        return excused[0]
    method, drop = others[0].method, others[0].violations[0]
    enough = math.ceil(10 * drop.max_drop) / 10
    raise ValueError(
        "no method is accurate enough, so nothing is written. "
        f"With the best one ({method}), {drop.description}.\n"
        f"Use the original, accept the loss with --max-drop {enough:g}, or train for longer: "
        "rounding changes fewer answers of a confident model."
    )


def answer(export: Export, sample: Sample) -> np.ndarray:
    """The name of the likeliest class for each image."""
    model, names = export.as_model(), []
    for pixels in tqdm(sample, "judging", leave=False, disable=None, unit="batch"):
        names += [prediction.classes[0] for prediction in model.predict_pixels(pixels, 1)]
    return np.array(names)


def seconds_per_image(export: Export, sample: Sample) -> float:
    """The fastest of a few passes, which is the least disturbed by other programs."""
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
