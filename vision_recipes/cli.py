"""Run or copy an example, prepare data for it, evaluate its runs and export its models."""

from __future__ import annotations

import argparse
import io
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

from . import copying, examples
from .data.audit import flags as audit_flags
from .data.prepare import flags as prepare_flags
from .data.revise import flags as revise_flags
from .examples import EXAMPLES
from .ship.explain import flags as explain_flags

RUN = "a run folder or a checkpoint"
CODE = "the folder of your edited copy of the example, if the run was trained with one"
SKIP_BAD_IMAGES = "report unreadable images and continue without them, instead of stopping"
RUN_OR_EXPORT = "a run folder, a checkpoint or an exported .onnx file"


def parse_args(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "vision-recipes",
        usage="%(prog)s COMMAND [arguments]",
        description=__doc__,
        epilog="An example takes its train.py's flags. EXAMPLE/SCRIPT runs another of its scripts, "
        "such as imagenet_elastic/predict.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=version("vision-recipes"))
    commands = parser.add_subparsers(
        dest="command", metavar="COMMAND", required=True, prog="vision-recipes"
    )

    def command(name: str, summary: str, usage: str | None = None) -> argparse.ArgumentParser:
        usage = usage and f"%(prog)s {usage}"
        return commands.add_parser(name, help=summary, usage=usage, allow_abbrev=False)

    for name, summary in EXAMPLES.items():
        command(name, summary)
    flag = command("copy", "start a project from an example").add_argument
    flag("example", choices=EXAMPLES, metavar="EXAMPLE", help="one of %(choices)s")
    flag("destination", type=Path, metavar="DEST", help="a new or empty folder")
    flag("--lean", action="store_true", help="leave out the IPU and Horovod files")

    flag = command("sample-data", "write a small data set of handwritten digits").add_argument
    flag("folder", type=Path, metavar="DIR", help="the folder to write them to")
    prepare_flags.add_flags(command("prepare", "convert a data set into one folder per class"))
    audit_flags.add_flags(command("audit", "find wrong labels and duplicates"))
    revise_flags.add_flags(command("revise", "write the next version of a data set"))

    flag = command("report", "write an HTML report on a run and its mistakes").add_argument
    flag("run", type=Path, metavar="RUN", help="the folder of a run or an evaluation")
    flag("--output", type=Path, metavar="FILE", help="the page to write (default: RUN/report.html)")
    flag("--images", type=Path, metavar="DIR", help="the run's data folder, if it has moved")
    flag = command("compare", "compare the flags and scores of runs").add_argument
    flag("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    flag = command("plot", "draw the learning curves of runs").add_argument
    flag("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    output_help = "the PNG, SVG or PDF file to write (default: curves.png, inside a single RUN)"
    flag("--output", type=Path, metavar="FILE", help=output_help)

    def command_on_a_run(name: str, summary: str, usage: str) -> argparse.ArgumentParser:
        subparser = command(name, summary, f"RUN {usage} [flags]")
        flag = subparser.add_argument
        flag("run", type=Path, metavar="RUN", help=RUN if name == "export" else RUN_OR_EXPORT)
        flag("--code", type=Path, metavar="FOLDER", help=CODE)
        return subparser

    flag = command_on_a_run("evaluate", "score a model on a data set", "DIR").add_argument
    flag("data", type=Path, metavar="DIR", help="the data, in a layout that the example reads")
    flags_help = "more flags, such as --split test; `evaluate RUN DIR --help` lists them"
    flag("flags", nargs=argparse.REMAINDER, help=flags_help)
    flag = command_on_a_run("predict", "label images", "IMAGE_OR_FOLDER...").add_argument
    flags_help = "the images, then flags such as --format csv; `predict RUN --help` lists them"
    flag("flags", nargs=argparse.REMAINDER, help=flags_help)
    flag = command_on_a_run("export", "write a model as ONNX or safetensors", "OUT").add_argument
    flags_help = "the file to write, then any flags; `export RUN --help` lists them"
    flag("flags", nargs=argparse.REMAINDER, help=flags_help)

    flag = command("index", "let a model detect images unlike its training images").add_argument
    flag("run", type=Path, metavar="RUN", help=RUN)
    flag("data", type=Path, nargs="?", metavar="DIR", help="the run's images, if they have moved")
    flag("--code", type=Path, metavar="FOLDER", help=CODE)
    flag("--device", default="auto", help="where to run the model: auto, cpu, cuda or mps")
    flag("--skip-bad-images", action="store_true", help=SKIP_BAD_IMAGES)
    explain_flags.add_flags(command("explain", "write an HTML page with heat maps of predictions"))

    flag = command("quantize", "make an exported model smaller and faster").add_argument
    flag("model", type=Path, metavar="MODEL.onnx", help="a model that `export` wrote")
    flag("data", type=Path, metavar="DIR", help="the image folder that the model was trained on")
    flag("output", type=Path, metavar="OUT.onnx", help="the int8 model to write")
    drop_help = (
        "percentage points by which top-1 and balanced accuracy may fall (default: %(default)s)"
    )
    flag("--max-drop", type=float, default=2.0, metavar="POINTS", help=drop_help)
    fraction_help = "the run's --val-fraction; needed only for an export from before version 0.3"
    flag("--val-fraction", type=float, metavar="X", help=fraction_help)
    flag("--skip-bad-images", action="store_true", help=SKIP_BAD_IMAGES)
    return parser.parse_args(argv)


def run_command(args: argparse.Namespace) -> Callable[[], object] | None:
    """Run a command. If work is left for an example's script, return a function that does it.

    Each command imports its libraries only when it is called, so that --help is fast.
    """
    match args.command:
        case "copy":
            copying.copy(args.example, args.destination, args.lean)
        case "sample-data":
            from .data.sample import write_sample_data

            write_sample_data(args.folder)
        case "prepare":
            from .data.prepare.command import prepare

            prepare(args)
        case "audit":
            from .data.audit.command import audit

            audit(args)
        case "revise":
            from .data.revise.command import revise

            revise(args)
        case "report":
            from .judge.report import report

            report(args.run, args.output, args.images)
        case "compare":
            from .judge.compare import compare

            compare(args.runs)
        case "plot":
            from .judge.plot import plot

            plot(args.runs, args.output)
        case "evaluate" | "predict" | "export":
            from .ship.commands import use_run

            return use_run(args)
        case "index":
            from .ship.indexing import index

            index(args)
        case "explain":
            from .ship.explain.command import explain

            explain(args)
        case "quantize":
            from .ship.quantize.command import quantize

            quantize(args)
    return None


@contextmanager
def short_errors() -> Iterator[None]:
    """Print a user's mistake as a message without a traceback, and exit with status 2.

    SIGTERM becomes an exception, so that temporary files and locks are cleaned up.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if in_main_thread:  # only the main thread may set signal handlers
        before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    except KeyboardInterrupt:
        raise SystemExit(128 + signal.SIGINT) from None
    except MemoryError:
        print("error: out of memory; lower --batch-size, if the command has it", file=sys.stderr)
        raise SystemExit(2) from None
    except (OSError, ValueError, argparse.ArgumentTypeError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None
    finally:
        if in_main_thread:
            signal.signal(signal.SIGTERM, before)


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    with short_errors():
        if argv and argv[0].partition("/")[0] in EXAMPLES:
            examples.run(argv[0], argv[1:])
        script = run_command(parse_args(argv))
    if script:
        script()  # outside short_errors, since an example's script does its own error handling


if __name__ == "__main__":
    main()
