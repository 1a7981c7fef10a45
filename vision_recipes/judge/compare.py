"""A table of runs: what differs, the scores with their uncertainty, and which gaps are noise."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from vision_recipes.text import printable

from .run_files import DATA_FLAGS, RunFiles, read_run, share_intervals, without_scores
from .same_images import Scored, have_same_images
from .verdicts import verdicts

# A key of result.json, then its column's heading and format.
SCORES = {
    "top1": ("top-1", ".2f"),
    "top1_tta": ("TTA", ".2f"),
    "balanced_top1": ("balanced", ".2f"),
    "knn_top1": ("k-NN", ".2f"),
    "val_loss": ("loss", ".4f"),
    "val_count": ("of", ",.0f"),
    "images_per_second": ("images/s", ",.1f"),
    "seconds": ("seconds", ",.0f"),
}
DIGESTS = ("code_digest", "data_digest")
ABSENT = "-"
FLAGS_ACROSS_EXAMPLES = 4  # with more columns than this, they are left out
# These mean the same in all examples, and no score or speed can be read without them.
COMMON_FLAGS = ("image_size", "device")
CIFAR_SIZE = "32"  # cifar_resnet has no flag for it


class Line(NamedTuple):
    name: str
    about: dict[str, str]  # the cells that tell it from the other lines, by heading
    scores: dict[str, str]
    remark: str


def settings(run: RunFiles) -> dict[str, str]:
    """The flags, and digests of the code and the training data, which older runs lack."""
    if not run.result:
        return {}
    implied = {"image_size": CIFAR_SIZE} if run.example == "cifar_resnet" else {}
    return (
        implied
        | run.settings
        | {name: printable(run.result.get(name) or ABSENT) for name in DIGESTS}
    )


def differing(runs: Sequence[RunFiles]) -> list[str]:
    """The settings with two values or more among the runs that have them, and mean one thing."""
    values: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for run in runs:
        for name, text in settings(run).items():
            values[name, None if name in COMMON_FLAGS else run.example].add(text)
    names = dict.fromkeys(name for (name, _), texts in values.items() if len(texts) > 1)
    return sorted(names, key=lambda name: name == "seed")  # the seed last


def describe(runs: Sequence[RunFiles]) -> list[dict[str, str]]:
    """For each run, the cells that tell it from the others."""
    names = differing(runs)
    is_mixed = len({run.example for run in runs if run.example}) > 1
    if is_mixed:
        names = [name for name in names if name not in ("model", *DATA_FLAGS)]
    if is_mixed and len({*names} - {*COMMON_FLAGS}) > FLAGS_ACROSS_EXAMPLES:
        names = [name for name in names if name in (*COMMON_FLAGS, "seed")]
    described = []
    for run in runs:
        values = settings(run)
        values |= {name: values[name][:8] for name in DIGESTS if name in values}
        cells = {name: values.get(name, ABSENT) for name in names}
        if is_mixed:
            about = {"example": run.example, "model": run.model, "data": run.data}
            cells = {name: printable(text or ABSENT) for name, text in about.items()} | cells
        described.append(cells)
    return described


def by_images(runs: Sequence[Scored]) -> list[list[Scored]]:
    """Group the runs that were scored on the same images, in the order in which they were named."""
    groups: list[list[Scored]] = []
    for run in runs:
        matches = (group for group in groups if all(have_same_images(run, x) for x in group))
        if (group := next(matches, None)) is not None:
            group.append(run)
        else:
            groups.append([run])
    return groups


def by_experiment(runs: Sequence[Scored]) -> list[list[Scored]]:
    """Group the runs that have a result and differ in nothing but their seed."""
    groups: dict[object, list[Scored]] = defaultdict(list)
    for each in runs:
        others = frozenset(item for item in settings(each.run).items() if item[0] != "seed")
        groups[(each.run.example, others) if each.run.has_result else each].append(each)
    return list(groups.values())


def score_cells(scored: Scored) -> dict[str, str]:
    scores, intervals = scored.run.scores, share_intervals(scored.run.scores)
    if scored.confusion:
        intervals["balanced_top1"] = scored.confusion.balanced_interval()
    cells = {}
    for key, (heading, form) in SCORES.items():
        if key in scores:
            interval = f" ({intervals[key]})" if key in intervals else ""
            cells[heading] = f"{scores[key]:{form}}{interval}"
    return cells


def mean_cells(runs: Sequence[RunFiles]) -> dict[str, str]:
    """The mean and the sample standard deviation of each score."""
    cells = {}
    for key, (heading, form) in SCORES.items():
        if all(key in run.scores for run in runs):
            values = [run.scores[key] for run in runs]
            spread = "" if key == "val_count" else f" ± {stdev(values):{form}}"
            cells[heading] = f"{mean(values):{form}}{spread}"
    return cells


def unlike_cells(run: RunFiles, runs: Sequence[RunFiles]) -> list[str]:
    """The headings under which this run's figure measures other work than its neighbours'."""
    trained = [each for each in runs if each.scores and not each.is_evaluation]
    if run.is_evaluation:
        return ["seconds"] if trained else []
    if run.trains_on_features and not all(each.trains_on_features for each in trained):
        return ["images/s"]
    return []


def one_per_seed(group: Sequence[Scored]) -> list[Scored]:
    """A run that repeats a seed is no new draw, and would make the spread look small."""
    firsts: dict[str | None, Scored] = {}
    for each in group:
        firsts.setdefault(each.run.settings.get("seed"), each)
    return list(firsts.values())


def experiment_lines(
    group: Sequence[Scored], described: dict[Scored, dict[str, str]], unlike: Sequence[str]
) -> Iterator[Line]:
    """A line for each run, and one for their mean, without the cells that are `unlike`."""

    def like(cells: dict[str, str]) -> dict[str, str]:
        return {heading: text for heading, text in cells.items() if heading not in unlike}

    counted = one_per_seed(group)
    for each in group:
        last = remark(each.run, is_left_out=len(counted) > 1 and each not in counted)
        yield Line(printable(each.run.folder), described[each], like(score_cells(each)), last)
    if len(counted) > 1:
        about, cells = described[group[0]] | {"seed": ""}, mean_cells([x.run for x in counted])
        yield Line(f"mean of {len(counted)}", about, like(cells), remark(group[0].run))


def table(runs: Sequence[Scored], image_sets: Sequence[list[Scored]]) -> list[list[str]]:
    every_run = [each.run for each in runs]
    described = dict(zip(runs, describe(every_run)))
    if len(image_sets) > 1:
        numbers = {each: str(n) for n, group in enumerate(image_sets, 1) for each in group}
        for each in runs:
            described[each]["image-set"] = numbers.get(each, "?")

    lines: list[Line] = []
    unplaced = [each for each in runs if not each.run.result]
    for image_set in [*image_sets, unplaced]:
        for group in by_experiment(image_set):
            lines += experiment_lines(group, described, unlike_cells(group[0].run, every_run))

    headings = [name for name, _ in SCORES.values() if any(name in line.scores for line in lines)]
    rows = [["run", *described[runs[0]], *headings, ""]]
    for line in lines:
        scores = [line.scores.get(heading, ABSENT) for heading in headings]
        rows.append([line.name, *line.about.values(), *scores, line.remark])
    return rows


def remark(run: RunFiles, is_left_out: bool = False) -> str:
    remarks = {
        "unfinished": run.unfinished,
        "no run": not (run.unfinished or run.result),
        "repeats a seed, so not in the mean": is_left_out,
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def footnotes(runs: Sequence[RunFiles], image_sets: Sequence[list[Scored]]) -> Iterator[str]:
    if any("val_count" in run.scores for run in runs):
        yield "In brackets is a 95% interval, for the chance in which images were scored."
    groups = [one_per_seed(group) for each in image_sets for group in by_experiment(each)]
    if averaged := [each.run for group in groups if len(group) > 1 for each in group]:
        yield "± is the sample standard deviation over runs that differ only in their seed."
        if not all(run.result.get("code_digest") for run in averaged):
            yield "Older runs may also differ in their code or data, which they do not record."
    unlike = {heading for run in runs for heading in unlike_cells(run, runs)}
    if "images/s" in unlike:
        yield "A probe trains on cached features, so its images/s are left out."
    if "seconds" in unlike:
        yield "An evaluation trains nothing, so its seconds are left out."
    if len(image_sets) > 1:
        yield "The runs were scored on different images. Compare rows only within an image-set."
    for run in runs:
        if run.unfinished:
            yield f"{printable(run.folder)} is unfinished: {run.unfinished}."
    if len(runs) > 1 and any(run.rows and not run.result for run in runs):
        yield "Until a run ends, its flags and its images are not known."


def compare(folders: Sequence[Path]) -> None:
    distinct = {folder.resolve(): folder for folder in folders}  # or a mean would count one twice
    runs = [Scored(read_run(folder)) for folder in distinct.values()]
    if not any(each.run.scores for each in runs):
        raise without_scores(runs[0].run)
    image_sets = by_images([each for each in runs if each.run.result])
    rows = table(runs, image_sets)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    for lines in [footnotes([each.run for each in runs], image_sets), *verdicts(image_sets)]:
        if paragraph := "\n".join(lines):
            print(f"\n{paragraph}")
