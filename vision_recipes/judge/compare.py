"""A table of runs: what differs, the scores with their uncertainty, and which gaps are noise."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from statistics import mean, stdev

from vision_recipes.text import printable

from .paired import Scored, mcnemar
from .run_files import DATA_FLAGS, RunFiles, read_run, share_intervals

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
SIGNIFICANCE = 0.05


def settings(run: RunFiles) -> dict[str, str]:
    """The flags, and digests of the code and the training data, which older runs lack."""
    if not run.result:
        return {}
    return run.settings | {name: printable(run.result.get(name) or ABSENT) for name in DIGESTS}


def differing(runs: Sequence[RunFiles]) -> list[str]:
    """The settings with two values or more among the runs of one example that have them."""
    values: dict[tuple[str, str | None], set[str]] = defaultdict(set)
    for run in runs:
        for name, text in settings(run).items():
            values[name, run.example].add(text)
    names = dict.fromkeys(name for (name, _), texts in values.items() if len(texts) > 1)
    return sorted(names, key=lambda name: name == "seed")  # the seed last


def describe(runs: Sequence[RunFiles]) -> list[dict[str, str]]:
    """For each run, the cells that tell it from the others."""
    names = differing(runs)
    is_mixed = len({run.example for run in runs if run.example}) > 1
    if is_mixed:
        names = [name for name in names if name not in ("model", *DATA_FLAGS)]
    if is_mixed and len(names) > FLAGS_ACROSS_EXAMPLES:
        names = [name for name in names if name == "seed"]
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
        matches = (group for group in groups if all(map(run.has_same_images, group)))
        if (group := next(matches, None)) is not None:
            group.append(run)
        else:
            groups.append([run])
    return groups


def by_experiment(runs: Sequence[Scored]) -> list[list[Scored]]:
    """Group the finished runs that differ in nothing but their seed."""
    groups: dict[object, list[Scored]] = defaultdict(list)
    for each in runs:
        others = frozenset(item for item in settings(each.run).items() if item[0] != "seed")
        groups[(each.run.example, others) if each.run.finished else each].append(each)
    return list(groups.values())


def score_cells(scored: Scored) -> dict[str, str]:
    scores, intervals = scored.run.scores, share_intervals(scored.run.scores)
    if scored.answers:
        intervals["balanced_top1"] = scored.answers.balanced_interval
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


def remark(run: RunFiles) -> str:
    if run.finished:
        return ""
    return f"unfinished: epoch {run.rows[-1]['epoch']}" if run.rows else "no epoch yet"


def table(runs: Sequence[Scored], image_sets: Sequence[list[Scored]]) -> list[list[str]]:
    described = dict(zip(runs, describe([each.run for each in runs])))
    scores = {each: score_cells(each) for each in runs}
    if len(image_sets) > 1:
        numbers = {each: str(n) for n, group in enumerate(image_sets, 1) for each in group}
        for each in runs:
            described[each]["image-set"] = numbers.get(each, "?")
    headings = [name for name, _ in SCORES.values() if any(name in s for s in scores.values())]
    rows = [["run", *described[runs[0]], *headings, ""]]

    def add(name: str, about: dict[str, str], cells: dict[str, str], last: str = "") -> None:
        rows.append([name, *about.values(), *(cells.get(key, ABSENT) for key in headings), last])

    unplaced = [each for each in runs if not each.run.result]
    for image_set in [*image_sets, unplaced]:
        for group in by_experiment(image_set):
            for each in group:
                add(printable(each.run.folder), described[each], scores[each], remark(each.run))
            if len({each.run.flags.get("seed") for each in group}) > 1:
                cells = mean_cells([each.run for each in group])
                add(f"mean of {len(group)}", described[group[0]] | {"seed": ""}, cells)
    return rows


def verdicts(runs: Sequence[Scored]) -> Iterator[str]:
    """Test the best of some runs on the same images against each of the others."""
    tested = [(each.run, each.answers) for each in runs if each.answers]
    if len(runs) > 1 and (lacking := [each.run for each in runs if not each.answers]):
        names = ", ".join(printable(run.folder) for run in lacking)
        yield f"No paired test for {names}: it needs a finished run's predictions.csv."
    if len(tested) < 2:
        return
    # Any pair could have come out widest, so all of them share the risk (Bonferroni).
    level = SIGNIFICANCE / math.comb(len(tested), 2)
    tested.sort(key=lambda each: -sum(each[1].is_right))
    (best, best_answers), count = tested[0], len(tested[0][1].images)
    yield f"Top-1 on the same {count:,} images, by McNemar's exact test at p < {level:.2g}:"
    for run, answers in tested[1:]:
        wins, losses, p_value = mcnemar(best_answers, answers)
        verdict = "more than noise" if p_value < level else "within noise"
        gap = f"{100 * (wins - losses) / count:+.2f} points"
        yield (
            f"  {printable(best.folder)} against {printable(run.folder)}: {gap}, {verdict} "
            f"(p = {p_value:.2g}; {wins:,} images won, {losses:,} lost)"
        )


def footnotes(rows: Sequence[list[str]], runs: Sequence[Scored]) -> Iterator[str]:
    if any("val_count" in each.run.scores for each in runs):
        yield "In brackets is a 95% interval, for the chance in which images were scored."
    if len(rows) > 1 + len(runs):
        yield "± is the sample standard deviation over runs that differ only in their seed."
        if not all(each.run.result.get("code_digest") for each in runs if each.run.result):
            yield "Older runs may also differ in their code or data, which they do not record."
    if "image-set" in rows[0]:
        yield "The runs were scored on different images. Compare scores only within an image-set."
    unknown = [printable(each.run.folder) for each in runs if not each.run.result]
    if unknown and len(runs) > 1:
        yield f"Until a run ends, it is not known which images it scores: {', '.join(unknown)}."


def compare(folders: Sequence[Path]) -> None:
    distinct = {folder.resolve(): folder for folder in folders}  # or a mean would count one twice
    runs = [Scored(read_run(folder)) for folder in distinct.values()]
    if not any(each.run.scores for each in runs):
        raise ValueError(f"{folders[0]} has no result.json and no metrics.jsonl; name run folders")
    image_sets = by_images([each for each in runs if each.run.result])
    rows = table(runs, image_sets)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    for lines in [footnotes(rows, runs), *map(verdicts, image_sets)]:
        if paragraph := "\n".join(lines):
            print(f"\n{paragraph}")
