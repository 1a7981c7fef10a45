"""`vision-recipes plot`: draw the learning curves of one run or several, finished or not."""

from __future__ import annotations

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from vision_recipes.output import check_replaceable, write_signed
from vision_recipes.text import printable

from .run_files import RunFiles, custom_metrics, read_metrics, read_result

# A panel's title, then the metric of its solid line and that of its dashed one.
Panel = tuple[str, str, str | None]
PANELS: list[Panel] = [
    ("Loss", "val_loss", "train_loss"),
    ("Top-1 accuracy (%)", "top1", "train_top1"),
    ("Learning rate at the epoch's end", "lr", None),
    ("Training images a second", "images_per_second", None),
]
COMMAND = "vision-recipes plot"
SUFFIXES = (".png", ".svg", ".pdf")  # viewers of these ignore the line that write_signed appends
VALIDATION: dict[str, Any] = {"marker": "o", "markersize": 3.5}
TRAINING: dict[str, Any] = {**VALIDATION, "linestyle": "--", "markerfacecolor": "white"}


def read_history(run: Path) -> RunFiles:
    """`run` is a run folder, or its metrics.jsonl."""
    path = run if run.is_file() else run / "metrics.jsonl"
    if not path.is_file():
        raise FileNotFoundError(f"{path} does not exist; a run writes it after its first epoch")
    history = RunFiles(path.parent, read_metrics(path), result={})
    if not history.rows:
        raise ValueError(f"{path} contains no epoch yet; wait until the first one has ended")
    with suppress(OSError, ValueError):  # the curves need no result
        history.result = read_result(path.with_name("result.json"))
    return history


def comparable_rows(runs: Sequence[RunFiles]) -> list[list[dict[str, Any]]]:
    """Each run's rows. A linear probe's speed is dropped if another run trains on images."""
    if not all(run.trains_on_features for run in runs):
        for row in (row for run in runs if run.trains_on_features for row in run.rows):
            row.pop("images_per_second", None)
    return [run.rows for run in runs]


def choose_panels(histories: Sequence[list[dict[str, Any]]]) -> list[Panel]:
    """PANELS, plus one for each custom metric. If no run has top-1, those replace its panel."""
    rows = [row for history in histories for row in history]
    names = dict.fromkeys(key.removeprefix("train_") for row in rows for key in custom_metrics(row))
    custom: list[Panel] = [(printable(name), name, f"train_{name}") for name in names]
    loss, top1, *others = PANELS
    if custom and not any("top1" in row or "train_top1" in row for row in rows):
        return [loss, *custom, *others]
    return [loss, top1, *custom, *others]


def draw_panel(axes: Axes, panel: Panel, histories: Sequence[list[dict[str, Any]]]) -> None:
    title, solid, dashed = panel
    for index, rows in enumerate(histories):
        for key, style in ((solid, VALIDATION), (dashed, TRAINING)):
            points = [(row["epoch"], row[key]) for row in rows if key and key in row]
            if points:
                every = len(points) // 30 + 1  # more dots would hide the dashes
                axes.plot(*zip(*points), color=f"C{index}", markevery=every, **style)
    axes.set_title(title, parse_math=False)
    axes.set_xlabel("epoch")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, min_n_ticks=1))
    axes.grid(alpha=0.3)
    if dashed:
        styles = [Line2D([], [], color="grey", **style) for style in (VALIDATION, TRAINING)]
        axes.legend(styles, ["validation", "training"])
    else:
        axes.set_ylim(0, axes.get_ylim()[1] * 1.05)


def draw(runs: Sequence[Path]) -> Figure:
    histories = comparable_rows([read_history(run) for run in runs])
    panels = choose_panels(histories)
    grid_rows = math.ceil(len(panels) / 2)
    figure = Figure(figsize=(10, 3.5 * grid_rows), layout="constrained")
    for number, panel in enumerate(panels, 1):
        draw_panel(figure.add_subplot(grid_rows, 2, number), panel, histories)
    colours = [Line2D([], [], color=f"C{index}") for index in range(len(runs))]
    blanks = [""] * len(runs)
    legend = figure.legend(colours, blanks, loc="outside upper center", ncols=3, frameon=False)
    for text, run in zip(legend.get_texts(), runs):
        # Names are set afterwards: as labels, "$a$" would be read as mathematics and "_a" hidden.
        text.set(text=printable(run), parse_math=False)
    return figure


def plot(runs: Sequence[Path], output: Path | None) -> None:
    if output is None:
        output = runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()
    if output.is_dir():
        output /= "curves.png"
    elif not output.suffix:
        output = output.with_name(f"{output.name.rstrip('.')}.png")
    if output.suffix.lower() not in SUFFIXES:
        raise ValueError(f"--output {output} must end in one of {', '.join(SUFFIXES)}")
    check_replaceable(output, COMMAND)
    content = io.BytesIO()
    draw(runs).savefig(content, format=output.suffix[1:], dpi=110)
    write_signed(output, content.getvalue(), COMMAND)
    print(f"drew {output}")
