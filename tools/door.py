"""One door to all examples: find a run's checkpoint and its example, and call the right script."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from .examples import EXAMPLES, ROOT, find_script
from .isolation import example_module

# The latest checkpoint of a run, by example. caffe2_port has one for each epoch.
CHECKPOINTS = [
    "checkpoint-instance-0.pt",
    "checkpoint.pth.tar",
    "last.ckpt",
    "checkpoint.pth",
    "*_[0-9]*.pt",
]
DATA_FLAGS = {"cifar_resnet": "--data-dir", "caffe2_port": "--test_data"}  # the others' is --data


def import_script(name: str) -> ModuleType:
    path = find_script(name)
    return example_module(path.parent.name, path.stem)


def find_checkpoint(run: Path) -> Path:
    """`run` itself if it is a file, or else the checkpoint whose score the run folder reports."""
    if run.is_file():
        return run
    if not run.is_dir():
        raise FileNotFoundError(f"there is no run folder or checkpoint at {run}")
    for pattern in CHECKPOINTS:
        found = list(run.glob(pattern))
        if len(found) == 1:
            return found[0]
        if found:
            return max(found, key=lambda path: peek(path).get("step", 0))
    # An evaluation's folder names its checkpoint, and so does a run with --checkpoint-file.
    named = example_module("common", "meters").read_result(run).get("checkpoint")
    if not isinstance(named, str):
        raise FileNotFoundError(f"{run} holds no checkpoint; name the folder of one run")
    for path in (run / Path(named).name, Path(named)):
        if path.is_file():
            return path
    raise FileNotFoundError(f"the checkpoint of {run} is no longer at {named}; name that file")


def peek(checkpoint: Path) -> dict[str, Any]:
    """A checkpoint's content, with its tensors left on the disk. No code in the file is run."""
    import torch

    checkpoint.open("rb").close()  # so that a lack of permission is not called damage
    try:
        return dict(torch.load(checkpoint, map_location="cpu", weights_only=True, mmap=True))
    except Exception as error:  # a damaged file can raise nearly anything
        raise ValueError(f"{checkpoint} is cut short, damaged or not a checkpoint") from error


def find_example(checkpoint: Path) -> str:
    if checkpoint.suffix == ".mdl":
        return "caffe2_port"
    if checkpoint.suffix == ".onnx":
        raise ValueError(
            f"{checkpoint} is an export, which only predict and quantize take; name the run folder"
        )
    if checkpoint.suffix == ".safetensors":
        raise ValueError(f"{checkpoint} holds weights alone; name a run folder or its checkpoint")
    example = peek(checkpoint).get("example")
    if not isinstance(example, str) or example not in EXAMPLES:
        raise ValueError(
            f"{checkpoint} is no example's checkpoint; "
            "for published weights, see `vision-recipes imagenet_elastic --help`"
        )
    return example


def find_run(run: Path, script: str) -> tuple[str, ModuleType, Path]:
    """The example that made `run`, its script of this name, and the checkpoint."""
    checkpoint = find_checkpoint(run)
    example = find_example(checkpoint)
    able = [name for name in EXAMPLES if (ROOT / name / f"{script}.py").is_file()]
    if example not in able:
        raise ValueError(
            f"{run} is from {example}, which cannot {script}; runs of {', '.join(able)} can"
        )
    return example, import_script(f"{example}/{script}"), checkpoint


def evaluate(run: Path, data: Path, flags: list[str]) -> Callable[[], object]:
    """The call that scores `run` on `data`."""
    example, train, checkpoint = find_run(run, "train")
    data_flag = DATA_FLAGS.get(example, "--data")
    return partial(train.main, [f"{data_flag}={data}", f"--evaluate={checkpoint}", *flags])


def ship(script: str, run: Path, arguments: list[str]) -> Callable[[], object]:
    """The call of predict.py or export.py on `run`."""
    _, module, checkpoint = find_run(run, script)
    return partial(module.main, [str(checkpoint), *arguments])
