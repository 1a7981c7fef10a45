"""Find the checkpoint that a RUN argument means, and the example that wrote it."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

from vision_recipes.examples import EXAMPLES
from vision_recipes.judge.run_files import CHECKPOINTS, read_result, unfinished_note


def find_checkpoint(run: Path) -> Path:
    """`run` itself if it is a file, or else the checkpoint whose score the run folder reports."""
    if run.is_file():
        return run
    if not run.is_dir():
        raise FileNotFoundError(f"there is no run folder, checkpoint or model at {run}")
    for pattern in CHECKPOINTS:
        found = list(run.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            return max(found, key=lambda path: peek(path).get("step", 0))
    # An evaluation's folder names its checkpoint, and so does a run with --checkpoint-file.
    result = run / "result.json"
    named = read_result(result).get("checkpoint") if result.exists() else None
    if not isinstance(named, str):
        raise FileNotFoundError(f"{run} contains no checkpoint; name the folder of one run")
    for path in (run / Path(named).name, Path(named)):
        if path.is_file():
            return path
    raise FileNotFoundError(f"the checkpoint of {run} is no longer at {named}; name that file")


def peek(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's content, with its tensors left on the disk. No code in the file is run."""
    import torch

    checkpoint.open("rb").close()  # a permission error must not be reported as damage
    try:
        return dict(torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{checkpoint} is incomplete, damaged or not a checkpoint") from error


def find_example(checkpoint: Path) -> str:
    if checkpoint.suffix == ".mdl":
        return "caffe2_port"
    if checkpoint.suffix == ".onnx":
        raise ValueError(f"{checkpoint} is an export already; name a run folder or its checkpoint")
    if checkpoint.suffix == ".safetensors":
        raise ValueError(f"{checkpoint} contains only weights; name a run folder or its checkpoint")
    example = peek(checkpoint).get("example")
    if not isinstance(example, str) or example not in EXAMPLES:
        raise ValueError(
            f"{checkpoint} was not written by any of the examples; "
            "for published weights, see `vision-recipes imagenet_elastic --help`"
        )
    return example


def say_if_unfinished(checkpoint: Path) -> None:
    if checkpoint.suffix not in (".onnx", ".mdl") and (note := unfinished_note(checkpoint.parent)):
        print(f"note: {note}", file=sys.stderr)
