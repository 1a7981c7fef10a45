"""Draw the curves of one run or several, finished or not."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

# A panel's title, then the metric of its solid line and that of its dashed one.
PANELS = [
    ("Loss", "val_loss", "train_loss"),
    ("Top-1 accuracy (%)", "top1", "train_top1"),
    ("Learning rate at the epoch's end", "lr", None),
    ("Training images a second", "images_per_second", None),
]


def read_rows(run: Path) -> list[dict[str, Any]]:
    path = run if run.is_file() else run / "metrics.jsonl"
    if not path.is_file():
        raise FileNotFoundError(f"{path} is not there; a run writes it after its first epoch")
    lines = path.read_text(encoding="utf-8").splitlines(keepends=True)
    rows = []
    for number, line in enumerate(lines, 1):
        try:
            row = json.loads(line)
            rows.append({**row, "epoch": row["epoch"]})
        except (ValueError, KeyError, TypeError):
            if line.strip() and line.endswith("\n"):  # a last line may be still on its way
                raise ValueError(f"{path}, line {number}: not a row of metrics") from None
    if not rows:
        raise ValueError(f"{path} holds no epoch yet")
    return rows


def draw(runs: Sequence[Path]) -> Figure:
    histories = [read_rows(run) for run in runs]
    figure = Figure(figsize=(10, 7), layout="constrained")
    for axes, (title, solid, dashed) in zip(figure.subplots(2, 2).flat, PANELS):
        for index, rows in enumerate(histories):
            for key, style in ((solid, ".-"), (dashed, ".--")):
                points = [
                    (row["epoch"], row[key]) for row in rows if key and row.get(key) is not None
                ]
                if points:
                    axes.plot(*zip(*points), style, color=f"C{index}")
        axes.set(title=title, xlabel="epoch")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
        if dashed:
            styles = [Line2D([], [], color="grey", linestyle=style) for style in ("-", "--")]
            axes.legend(styles, ["validation", "training"])
        else:
            axes.set_ylim(0, axes.get_ylim()[1] * 1.05)
    colours = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
    figure.legend(colours, map(str, runs), loc="outside upper center", ncols=3, frameon=False)
    return figure


def plot(runs: Sequence[Path], output: Path | None) -> None:
    figure = draw(runs)
    output = output or (runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()) / "curves.png"
    output.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(output, dpi=110)
    print(f"drew {output}")
