"""`evaluate`, `predict` and `export`: find out what RUN is, and call the code that reads it."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

from vision_recipes.examples import import_script

from .evaluate import evaluate
from .index import read_index
from .predict import predict
from .runs import find_checkpoint, find_example, say_if_unfinished

DATA_FLAGS = {"cifar_resnet": "--data-dir", "caffe2_port": "--test_data"}  # the others use --data


def use_run(args: argparse.Namespace) -> Callable[[], object]:
    """Start the command, and return a function that finishes it.

    That function runs an example's script, if one is needed, and warns if the run is unfinished.
    """
    checkpoint = find_checkpoint(args.run)
    script = dispatch(args, checkpoint)

    def finish() -> None:
        if script:
            script()
        say_if_unfinished(checkpoint)

    return finish


def dispatch(args: argparse.Namespace, checkpoint: Path) -> Callable[[], object] | None:
    """Run the command and return None, or return a call to the example's script that does it."""
    code, flags = take_code(args)
    is_export = checkpoint.suffix == ".onnx"
    if is_export and code:
        raise ValueError(f"{checkpoint} already contains the model's code, so leave out --code")

    if args.command == "predict":
        predict(checkpoint, code, flags)
        return None
    if args.command == "evaluate" and is_export:
        evaluate(checkpoint, args.data, flags)
        return None
    example = find_example(checkpoint)
    if args.command == "evaluate":
        data_flag = DATA_FLAGS.get(example, "--data")
        argv = [f"{data_flag}={args.data}", f"--evaluate={checkpoint}", *flags]
        return partial(import_script(f"{example}/train", code).main, argv)
    if example == "cifar_resnet" and not code:
        raise ValueError(f"{args.run} is from cifar_resnet, which cannot export; the others can")
    export = partial(import_script(f"{example}/export", code).main, [str(checkpoint), *flags])
    output = next((Path(word) for word in flags if word.endswith(".onnx")), None)
    if not output or not (index := read_index(checkpoint)):
        return export

    from .familiar_output import add_to_export  # imported late, since it needs onnx

    export()
    add_to_export(output, index)
    return None


def take_code(args: argparse.Namespace) -> tuple[Path | None, list[str]]:
    """Separate --code, which may also come after RUN, from the flags that are passed on."""
    parser = argparse.ArgumentParser(
        f"vision-recipes {args.command}", add_help=False, allow_abbrev=False
    )
    parser.add_argument("--code", type=Path, default=args.code)
    own, others = parser.parse_known_args(args.flags)
    return own.code, others
