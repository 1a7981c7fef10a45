"""A table of runs: the flags that differ, the scores, and their spread over seeds."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import mean, stdev
from typing import Any

from .run_files import RunFiles, printable, read_run

# Flags that say where a run keeps its files, how it logs, or how its processes find each other.
BOOKKEEPING = {
    *("output", "resume", "given", "cache_dir", "save_model_name", "save_freq"),
    *("checkpoint_file", "checkpoint_output_dir", "checkpoint_steps", "checkpoint_seconds"),
    *("log", "log_name", "print_freq", "tensorboard", "wandb"),
    *("file_store_path", "run_id", "redis_host", "redis_port", "launched_with_address"),
    *("timeout", "first_iter_timeout", "dist_timeout"),
}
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
ABSENT = "-"


def setting_text(value: Any) -> str:
    if isinstance(value, list):
        return ",".join(map(setting_text, value)) or "none"
    if isinstance(value, float):
        return str(value).removesuffix(".0")  # a default of 0 equals a typed 0.0
    return "none" if value is None else printable(value)


def settings(run: RunFiles) -> dict[str, str]:
    """What may change a run's result. A run that has never ended has not recorded any."""
    flags = {"example": run.example, **run.flags} if run.example else run.flags
    return {name: setting_text(value) for name, value in flags.items() if name not in BOOKKEEPING}


def differing(runs: Sequence[RunFiles]) -> list[str]:
    """The settings with two values or more among the runs that have them."""
    values: dict[str, set[str]] = {}
    for run in runs:
        for name, text in settings(run).items():
            values.setdefault(name, set()).add(text)
    names = [name for name, texts in values.items() if len(texts) > 1]
    return sorted(names, key=lambda name: name == "seed")  # the seed last


def by_experiment(runs: Sequence[RunFiles]) -> list[list[RunFiles]]:
    """Group the finished runs that differ in nothing but their seed."""
    groups: dict[object, list[RunFiles]] = {}
    for run in runs:
        others = frozenset(item for item in settings(run).items() if item[0] != "seed")
        key = (others, run.scores.get("val_count")) if run.finished else run.folder
        groups.setdefault(key, []).append(run)
    return list(groups.values())


def score_text(runs: Sequence[RunFiles], key: str) -> str:
    """One run's score, or the mean and the sample standard deviation of several."""
    if not all(key in run.scores for run in runs):
        return ABSENT
    values, form = [run.scores[key] for run in runs], SCORES[key][1]
    if len(values) == 1 or key == "val_count":
        return format(values[0], form)
    return f"{mean(values):{form}} ± {stdev(values):{form}}"


def remark(run: RunFiles) -> str:
    if run.finished:
        return ""
    return f"unfinished: epoch {run.rows[-1]['epoch']}" if run.rows else "no epoch yet"


def table(runs: Sequence[RunFiles]) -> list[list[str]]:
    flags = differing(runs)
    keys = [key for key in SCORES if any(key in run.scores for run in runs)]
    rows = [["run", *flags, *(SCORES[key][0] for key in keys), ""]]
    for group in by_experiment(runs):
        for run in group:
            values = settings(run)
            cells = [values.get(flag, ABSENT) for flag in flags]
            scores = [score_text([run], key) for key in keys]
            rows.append([printable(run.folder), *cells, *scores, remark(run)])
        if len({run.flags.get("seed") for run in group}) > 1:
            cells[flags.index("seed")] = ""
            scores = [score_text(group, key) for key in keys]
            rows.append([f"mean of {len(group)}", *cells, *scores, ""])
    return rows


def compare(folders: Sequence[Path]) -> None:
    distinct = {folder.resolve(): folder for folder in folders}  # or a mean would count one twice
    runs = [read_run(folder) for folder in distinct.values()]
    if not any(run.scores for run in runs):
        raise ValueError(f"{folders[0]} has no result.json and no metrics.jsonl; name run folders")
    rows = table(runs)
    widths = [max(map(len, column)) for column in zip(*rows)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths)).rstrip())
    if len(rows) > 1 + len(runs):
        print("± is the sample standard deviation over runs that differ only in their seed")
