"""`vision-recipes compare`: a table of runs, with their scores and the settings that differ.

Runs are grouped by the images that they were scored on (same_images.py), and runs that differ only
in their seed are averaged. Below the table, verdicts.py says which gaps are more than noise.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import NamedTuple

from vision_recipes.text import printable

from .run_files import DATA_FLAGS, RunFiles, accuracy_intervals, no_scores_error, read_run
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
FLAGS_ACROSS_EXAMPLES = 4  # with mixed examples, flag columns are omitted if there are more
# These mean the same in every example and affect every score and speed, so they are never omitted.
COMMON_FLAGS = ("image_size", "device")
CIFAR_SIZE = "32"  # cifar_resnet has no --image-size flag


class Line(NamedTuple):
    name: str
    description: dict[str, str]  # by column heading, the settings that differ between the runs
    scores: dict[str, str]
    remark: str


def settings(run: RunFiles) -> dict[str, str]:
    """The run's flags, and the digests of its code and training data if it recorded them."""
    if not run.result:
        return {}
    implied = {"image_size": CIFAR_SIZE} if run.example == "cifar_resnet" else {}
    return (
        implied
        | run.settings
        | {name: printable(run.result.get(name) or ABSENT) for name in DIGESTS}
    )


def differing(runs: Sequence[RunFiles]) -> list[str]:
    """The names of the settings whose values differ between the runs.

    A flag may mean different things in two examples, so values are compared only within an example,
    except for COMMON_FLAGS.
    """
    values: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for run in runs:
        for name, text in settings(run).items():
            values[name, None if name in COMMON_FLAGS else run.example].add(text)
    names = dict.fromkeys(name for (name, _), texts in values.items() if len(texts) > 1)
    return sorted(names, key=lambda name: name == "seed")  # the seed last


def describe(runs: Sequence[RunFiles]) -> list[dict[str, str]]:
    """For each run, the table cells that show how it differs from the others."""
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
            basics = {"example": run.example, "model": run.model, "data": run.data}
            cells = {name: printable(text or ABSENT) for name, text in basics.items()} | cells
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


def score_columns(runs: Sequence[RunFiles]) -> dict[str, tuple[str, str]]:
    """SCORES, preceded by the custom metrics of any runs that have no top-1 accuracy."""
    return {name: (printable(name), ".4f") for run in runs for name in run.custom_metrics} | SCORES


def score_cells(scored: Scored) -> dict[str, str]:
    scores, intervals = scored.run.scores, accuracy_intervals(scored.run.scores)
    if scored.confusion:
        intervals["balanced_top1"] = scored.confusion.balanced_interval()
    cells = {}
    for key, (heading, form) in score_columns([scored.run]).items():
        if key in scores:
            interval = f" ({intervals[key]})" if key in intervals else ""
            cells[heading] = f"{scores[key]:{form}}{interval}"
    return cells


def mean_cells(runs: Sequence[RunFiles]) -> dict[str, str]:
    """The mean and the sample standard deviation of each score."""
    cells = {}
    for key, (heading, form) in score_columns(runs).items():
        if all(key in run.scores for run in runs):
            values = [run.scores[key] for run in runs]
            spread = "" if key == "val_count" else f" ± {stdev(values):{form}}"
            cells[heading] = f"{mean(values):{form}}{spread}"
    return cells


def incomparable_columns(run: RunFiles, runs: Sequence[RunFiles]) -> list[str]:
    """The columns to leave empty for this run, because the other runs timed different work."""
    trained = [each for each in runs if each.scores and not each.is_evaluation]
    if run.is_evaluation:
        return ["seconds"] if trained else []
    if run.trains_on_features and not all(each.trains_on_features for each in trained):
        return ["images/s"]
    return []


def one_per_seed(group: Sequence[Scored]) -> list[Scored]:
    """The first run of each seed. Counting a repeat would make the spread look too small."""
    firsts: dict[str | None, Scored] = {}
    for each in group:
        firsts.setdefault(each.run.settings.get("seed"), each)
    return list(firsts.values())


def experiment_lines(
    group: Sequence[Scored], described: dict[Scored, dict[str, str]], omitted: Sequence[str]
) -> Iterator[Line]:
    """A line for each run, and one for their mean. The `omitted` columns stay empty."""

    def comparable(cells: dict[str, str]) -> dict[str, str]:
        return {heading: text for heading, text in cells.items() if heading not in omitted}

    counted = one_per_seed(group)
    for each in group:
        last = remark(each.run, is_left_out=len(counted) > 1 and each not in counted)
        yield Line(printable(each.run.folder), described[each], comparable(score_cells(each)), last)
    if len(counted) > 1:
        description = described[group[0]] | {"seed": ""}
        cells = mean_cells([each.run for each in counted])
        yield Line(f"mean of {len(counted)}", description, comparable(cells), remark(group[0].run))


def table(runs: Sequence[Scored], image_sets: Sequence[list[Scored]]) -> list[list[str]]:
    every_run = [each.run for each in runs]
    described = dict(zip(runs, describe(every_run)))
    if len(image_sets) > 1:
        numbers = {each: str(n) for n, group in enumerate(image_sets, 1) for each in group}
        for each in runs:
            described[each]["image-set"] = numbers.get(each, "?")

    lines: list[Line] = []
    without_result = [each for each in runs if not each.run.result]
    for image_set in [*image_sets, without_result]:
        for group in by_experiment(image_set):
            omitted = incomparable_columns(group[0].run, every_run)
            lines += experiment_lines(group, described, omitted)

    columns = score_columns(every_run).values()
    headings = [name for name, _ in columns if any(name in line.scores for line in lines)]
    rows = [["run", *described[runs[0]], *headings, ""]]
    for line in lines:
        scores = [line.scores.get(heading, ABSENT) for heading in headings]
        rows.append([line.name, *line.description.values(), *scores, line.remark])
    return rows


def remark(run: RunFiles, is_left_out: bool = False) -> str:
    remarks = {
        "unfinished": run.unfinished,
        "no run": not (run.unfinished or run.result),
        "repeats a seed, so not in the mean": is_left_out,
    }
    return "; ".join(text for text, applies in remarks.items() if applies)


def footnotes(runs: Sequence[RunFiles], image_sets: Sequence[list[Scored]]) -> Iterator[str]:
    if any(accuracy_intervals(run.scores) for run in runs):
        yield (
            "In brackets is a 95% interval: how far the score could move with another sample "
            "of images."
        )
    groups = [one_per_seed(group) for each in image_sets for group in by_experiment(each)]
    if averaged := [each.run for group in groups if len(group) > 1 for each in group]:
        yield "± is the sample standard deviation over runs that differ only in their seed."
        if not all(run.result.get("code_digest") for run in averaged):
            yield "Older runs may also differ in their code or data, which they do not record."
    omitted = {heading for run in runs for heading in incomparable_columns(run, runs)}
    if "images/s" in omitted:
        yield "A linear probe trains on cached features, so its images/s are left out."
    if "seconds" in omitted:
        yield "An evaluation trains nothing, so its seconds are left out."
    if len(image_sets) > 1:
        yield "The runs were scored on different images. Compare rows only within an image-set."
    for run in runs:
        if run.unfinished:
            yield f"{printable(run.folder)} is unfinished: {run.unfinished}."
    if len(runs) > 1 and any(run.rows and not run.result for run in runs):
        yield "A run records its flags and its validation images only when it ends."


def compare(folders: Sequence[Path]) -> None:
    distinct = {folder.resolve(): folder for folder in folders}  # count each run only once
    runs = [Scored(read_run(folder)) for folder in distinct.values()]
    if not any(each.run.scores for each in runs):
        raise no_scores_error(runs[0].run)
    image_sets = by_images([each for each in runs if each.run.result])
    rows = table(runs, image_sets)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    for lines in [footnotes([each.run for each in runs], image_sets), *verdicts(image_sets)]:
        if paragraph := "\n".join(lines):
            print(f"\n{paragraph}")
