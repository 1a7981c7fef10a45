"""Run or copy an example, make its data, and judge its runs."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from .examples import EXAMPLES, copy, run
from .prepare import flags as prepare_flags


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
    for name, summary in EXAMPLES.items():
        commands.add_parser(name, help=summary)
    flag = commands.add_parser("copy", help="start a project from an example").add_argument
    flag("example", choices=EXAMPLES, metavar="EXAMPLE", help="one of %(choices)s")
    flag("destination", type=Path, metavar="DEST", help="a new or empty folder")
    flag("--lean", action="store_true", help="leave out the IPU and Horovod files")
    prepare_flags.add_flags(commands.add_parser("prepare", help="sort a data set into folders"))
    flag = commands.add_parser("sample-data", help="write digits to train on").add_argument
    flag("folder", type=Path, metavar="DIR", help="the folder to write them to")
    flag = commands.add_parser("plot", help="draw the learning curves of runs").add_argument
    flag("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    flag(
        "--output",
        type=Path,
        metavar="FILE",
        help="the PNG, SVG or PDF file to write (default: curves.png, inside a single RUN)",
    )
    flag = commands.add_parser("compare", help="tabulate runs' flags and scores").add_argument
    flag("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    flag = commands.add_parser("report", help="write a page on a run and its mistakes").add_argument
    flag("run", type=Path, metavar="RUN", help="the folder of a run or an evaluation")
    flag("--output", type=Path, metavar="FILE", help="the page to write (default: RUN/report.html)")
    flag("--images", type=Path, metavar="DIR", help="where the run's data folder has moved to")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    argv = list(sys.argv[1:] if argv is None else argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a file's name may be in any encoding
    try:
        if argv and argv[0].partition("/")[0] in EXAMPLES:
            run(argv[0], argv[1:])
        args = parse_args(argv)
        # A command imports its libraries only when called, so that --help answers at once.
        if args.command == "copy":
            copy(args.example, args.destination, args.lean)
        elif args.command == "prepare":
            from .prepare.command import prepare

            prepare(prepare_flags.Options.from_args(args))
        elif args.command == "sample-data":
            from .sample_data import write_sample_data

            write_sample_data(args.folder)
        elif args.command == "compare":
            from .compare import compare

            compare(args.runs)
        elif args.command == "report":
            from .report import report

            report(args.run, args.output, args.images)
        else:
            from .plot import plot

            plot(args.runs, args.output)
    except (OSError, ValueError) as error:
        print(f"error: {error}", file=sys.stderr)
        raise SystemExit(2) from None


if __name__ == "__main__":
    main()
