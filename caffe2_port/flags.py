"""The command line: Caffe2's 39 flags, and ours. To add one, call add_argument in build_parser.

Every flag is saved in the checkpoint, and a resume, --evaluate and export.py inherit it from
there. List it in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may change it.

Some defaults depend on the database or the checkpoint. Once we know them, we give them to the
parser and parse again. So the command line always takes priority, and nothing assigns to `args`.
"""

from __future__ import annotations

import argparse
import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from common.locking import OUT_OF_MEMORY

Argv = Sequence[str] | None
Values = dict[str, Any]  # flag values, keyed by their names in `args`

RUNS = Path("runs/caffe2_port")
SHORT_SIDE = 256  # px; Caffe2 resized every image to this before the crop
CAFFE2_EPOCH_SIZE = 1_500_000
PER_CHANNEL = ("image_mean_per_channel", "image_std_per_channel")
INPUT_FLAGS = ("image_size", "resize", *PER_CHANNEL)

NO_EFFECT = {
    "use_nccl": "GPUs use NCCL wherever it is available",
    "use_ideep": "PyTorch uses oneDNN on CPUs by itself",
    "float16_compute": "updates stay in float32; --dtype float16 gives half-precision arithmetic",
    "enable_tensor_core": "cuDNN uses Tensor Cores by itself",
    "cudnn_workspace_limit_mb": "PyTorch sizes cuDNN's workspace by itself",
    "distributed_transport": "gloo uses TCP, and NCCL finds InfiniBand by itself",
}
# These flags apply to one command only, and are not saved.
PER_COMMAND = {
    "train_data", "test_data", "db_type", "output", "resume", "evaluate", "max_steps",
    "save_model_name", "file_store_path", "checkpoint_seconds", "timeout", "first_iter_timeout",
    "device", "dtype", "workers", "compile", "num_gpus", "gpus", "num_shards", "shard_id",
    "run_id", "redis_host", "redis_port", "distributed_interfaces", *NO_EFFECT,
}  # fmt: skip
SCORING = {"test_epoch_size", "eval_batch_stats", "score_copies"}
# Of the saved flags, a resume may change only these, and --load-model-path does not inherit them.
MAY_CHANGE = {"num_epochs", "load_model_path", "precision", "tensorboard", "wandb", *SCORING}
switch = argparse.BooleanOptionalAction  # gives both --name and --no-name


def build_parser(description: str | None = None) -> ArgumentParser:
    parser = ArgumentParser(
        description=description,
        usage="%(prog)s --train-data DB [flags]",
        formatter_class=HelpWithDefaults,
        allow_abbrev=False,
    )
    add = parser.add_argument_group("data").add_argument
    add(
        "--train-data",
        "--data",
        type=path,
        help="the training database, or null for synthetic input",
    )
    add("--test-data", type=path, help="a database to score after each epoch")
    add(
        "--db-type",
        choices=["lmdb", "minidb", "leveldb"],
        default="lmdb",
        help="the format of both databases",
    )
    add(
        "--shuffle",
        action=switch,
        help="shuffle the training records for each pass; "
        "by default, only if they are sorted by class",
    )
    add(
        "--epoch-size",
        type=count,
        help="images in an epoch; by default the size of the training database or that of a "
        "loaded .pt, and 1,500,000 for null input or a .mdl",
    )
    add("--test-epoch-size", type=count, help="score only the first this many test records")
    add(
        "--score-copies",
        action=switch,
        default=False,
        help="also score test images that are exact copies of training images",
    )
    add(
        "--workers",
        type=whole,
        help="data-loading processes for each device; by default chosen from the number of cores",
    )

    add_input_flags(parser)

    add = parser.add_argument_group(
        "model (taken from the checkpoint, if there is one)"
    ).add_argument
    families, depths = ["resnext", "shufflenet"], [18, 34, 50, 101, 152, 200]
    add(
        "--model",
        choices=families,
        nargs="?",
        const="resnext",
        default="resnext",
        help="the kind of network",
    )
    add("--num-layers", type=int, choices=depths, default=50, help="depth of a ResNe(X)t")
    add("--resnext-num-groups", type=count, default=1, help="groups in each 3 x 3 convolution")
    add(
        "--resnext-width-per-group",
        type=count,
        default=64,
        help="channels in each group in the first stage",
    )
    add(
        "--num-channels",
        type=between(1, 10_000),
        default=3,
        help="channels of the input images: 3 for colour, 1 for grey",
    )
    add(
        "--num-labels",
        type=between(2),
        default=1000,
        help="number of classes; taken from the database if it has class names",
    )

    add = parser.add_argument_group("training").add_argument
    add(
        "--num-epochs",
        "--epochs",
        type=count,
        default=1000,
        help="total number of epochs, including those of a loaded checkpoint",
    )
    add(
        "--batch-size",
        type=count,
        default=32,
        help="images in a step on each shard, split among its devices",
    )
    add(
        "--base-learning-rate",
        "--lr",
        type=amount,
        default=0.1,
        help="initial learning rate, which is divided by 10 every 30 epochs",
    )
    add(
        "--weight-decay",
        type=amount,
        default=1e-4,
        help="weight decay for weights and BatchNorm's scales, but not biases",
    )
    add(
        "--eval-batch-stats",
        action=switch,
        default=False,
        help="validate with each batch's own BatchNorm statistics, as Caffe2 did",
    )
    add(
        "--seed",
        type=whole,
        default=0,
        help="random seed for the initial weights, the order of the records and the augmentation",
    )

    add = parser.add_argument_group("the run").add_argument
    add("--output", type=path, help=f"the run folder; by default a new one in {RUNS}")
    add(
        "--resume",
        action="store_true",
        help="continue the run in --output, or the newest run if --output is not given",
    )
    add(
        "--load-model-path",
        "--weights",
        type=path,
        help="start a new run from this .mdl or .pt checkpoint",
    )
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this .mdl or .pt and stop")
    add("--max-steps", type=count, help="validate and stop after this step")
    add(
        "--save-model-name",
        default="resnext_model",
        help="checkpoints are named <this name>_<epochs>.pt",
    )
    add(
        "--file-store-path",
        type=path,
        help="a shared folder for the checkpoints, through which shards also find each other",
    )
    add(
        "--checkpoint-seconds",
        type=amount,
        default=300,
        help="save a checkpoint whenever this many seconds have passed since the last one",
    )
    add(
        "--timeout",
        type=seconds,
        default=60,
        help="seconds to allow for one step, and for all shards to connect",
    )
    add(
        "--first-iter-timeout",
        type=seconds,
        default=1200,
        help="seconds to allow for the first step of each epoch",
    )
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add("--device", type=device, default="auto", help="where to run: auto, cpu, cuda or mps")
    add(
        "--use-cpu",
        dest="device",
        action="store_const",
        const="cpu",
        help="the same as --device cpu",
    )
    add(
        "--precision",
        choices=["auto", "fp32", "bf16", "fp16"],
        default="auto",
        help="floating-point precision of training; validation always uses fp32",
    )
    add(
        "--dtype",
        choices=["float", "float16"],
        help="Caffe2's name for --precision: float is fp32, and float16 is fp16",
    )
    add("--compile", action=switch, default=False, help="compile the model with torch.compile")
    add(
        "--num-gpus",
        type=between(1, 1024),
        default=1,
        help="number of GPUs in this shard, or of processes on a CPU",
    )
    add("--gpus", type=device_ids, metavar="ID,ID", help="the GPUs to use, in place of --num-gpus")

    add = parser.add_argument_group("shards (mpirun and torchrun set the first two)").add_argument
    add("--num-shards", type=count, default=1, help="machines that train together")
    add("--shard-id", type=whole, default=0, help="this machine's number among them, from 0")
    add("--run-id", help="a name for the job, so that its shards do not connect to another job's")
    add(
        "--redis-host",
        help="a Redis server through which shards find each other, instead of through files",
    )
    add("--redis-port", type=between(1, 65_535), default=6379, help="the Redis server's port")
    add(
        "--distributed-interfaces",
        default="",
        help="network interfaces for the shards, separated by commas; only the first is used",
    )

    add = parser.add_argument_group("accepted, but without effect").add_argument
    add("--use-nccl", action="store_true", help=NO_EFFECT["use_nccl"])
    add("--use-ideep", default=False, metavar="BOOL", help=NO_EFFECT["use_ideep"])
    add("--float16-compute", action="store_true", help=NO_EFFECT["float16_compute"])
    add("--enable-tensor-core", action="store_true", help=NO_EFFECT["enable_tensor_core"])
    add(
        "--cudnn-workspace-limit-mb",
        type=int,
        default=64,
        metavar="N",
        help=NO_EFFECT["cudnn_workspace_limit_mb"],
    )
    add(
        "--distributed-transport",
        choices=["tcp", "ibverbs"],
        default="tcp",
        help=NO_EFFECT["distributed_transport"],
    )
    return parser


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        default = action.default
        has_default = default is not False and default not in (None, "", argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help


def add_input_flags(parser: ArgumentParser) -> None:
    """How an image becomes the model's input. A .mdl does not record these."""
    add = parser.add_argument_group("preprocessing").add_argument
    add("--image-size", type=side, default=224, help="side of the square crop, in pixels")
    add(
        "--resize",
        type=between(1, 8192),
        default=SHORT_SIDE,
        help="resize each image's short side to this many pixels before the crop",
    )
    levels = "for blue, green and red, on the scale from 0 to 255 (default: 128 each)"
    add(
        "--image-mean-per-channel",
        type=amount,
        nargs="+",
        metavar="N",
        help=f"the mean to subtract, {levels}",
    )
    add(
        "--image-std-per-channel",
        type=positive,
        nargs="+",
        metavar="N",
        help=f"the standard deviation to divide by, {levels}",
    )


# Combining the command line, the saved flags and the defaults


def explicit_flags(argv: Argv, description: str | None = None) -> Values:
    """Only the flags that were given on the command line."""
    parser = lenient_parser(description)
    # argparse does not replace a None with a default, so only the flags in `argv` get a value.
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args([]))))
    values = vars(parser.parse_args(respell_flags(argv, parser), unset))
    explicit = {name: value for name, value in values.items() if value is not None}
    if "dtype" in explicit:
        precision = "fp32" if explicit.pop("dtype") == "float" else "fp16"
        if explicit.get("precision", "auto") not in ("auto", precision):
            raise UsageError(
                f"--dtype contradicts --precision {explicit['precision']}; give only one"
            )
        explicit["precision"] = precision
    return explicit


def respell_flags(argv: Argv, parser: ArgumentParser) -> list[str]:
    """Respell each flag as the parser declares it, so that both underscores and hyphens work."""
    declared = {flag.replace("_", "-"): flag for flag in parser._option_string_actions}
    words = (word.partition("=") for word in (sys.argv[1:] if argv is None else argv))
    return [declared.get(name.replace("_", "-"), name) + sign + rest for name, sign, rest in words]


def lenient_parser(description: str | None = None) -> ArgumentParser:
    """A parser that requires no flag, since a checkpoint may supply it. See `check_complete`."""
    parser = build_parser(description)
    for action in parser._actions:  # argparse has no public list of its flags
        action.required = False
    return parser


def parse(explicit: Values, defaults: Values | None = None) -> Namespace:
    """Take each flag from `explicit`, or else from `defaults`, or else the parser's default."""
    parser, defaults = lenient_parser(), dict(defaults or {})
    if unknown := defaults.keys() - vars(parser.parse_args([])).keys():
        raise UsageError(
            f"the checkpoint was trained with {as_flag(min(unknown))}, which flags.py does not "
            "define; use the scripts of the project that wrote the checkpoint"
        )
    # Paths are saved as strings. argparse converts a single default back to a Path, but not a list.
    for action in parser._actions:
        if action.type in (Path, path) and isinstance(defaults.get(action.dest), list):
            defaults[action.dest] = [Path(each) for each in defaults[action.dest]]
    channels = (defaults | explicit).get("num_channels", parser.get_default("num_channels"))
    for name in PER_CHANNEL:
        defaults.setdefault(name, parser.get_default(name) or [128.0] * channels)
    parser.set_defaults(**defaults)
    return parser.parse_args([], Namespace(**explicit))


def check_command(args: Namespace) -> None:
    """Refuse invalid combinations of flags, before any file is read."""
    if args.evaluate and (args.resume or not args.test_data):
        raise UsageError("--evaluate needs --test-data, and cannot be combined with --resume")
    if not args.evaluate and not args.train_data:
        raise UsageError("--train-data is required: give a database, or null for synthetic input")
    if args.resume and (args.load_model_path or args.file_store_path) and not args.output:
        raise UsageError(
            "with --load-model-path or --file-store-path, --resume needs --output, "
            "since the newest run may belong to another job"
        )
    if Path(args.save_model_name).name != args.save_model_name:
        raise UsageError(
            "--save-model-name must not contain a folder; "
            "set the folder with --output or --file-store-path"
        )
    if args.shard_id >= args.num_shards:
        raise UsageError(f"--shard-id must be below --num-shards {args.num_shards}")


def check_complete(args: Namespace) -> None:
    """Check the flags that can be checked only after the checkpoint has supplied its own."""
    for name in PER_CHANNEL:
        if len(getattr(args, name)) != args.num_channels:
            raise UsageError(f"{as_flag(name)} needs {args.num_channels} values, one per channel")
    for action in build_parser()._actions:
        if action.required and getattr(args, action.dest) is None:
            raise UsageError(f"{action.option_strings[0]} is required")


def refuse_changes(values: Values, fixed: Values, whose: str, advice: str) -> None:
    """Raise an error if `values` differ from `fixed`. `whose` names the source of `fixed`."""
    for name, before in plain(fixed).items():
        if (now := plain(values.get(name, before))) != before:
            raise UsageError(f"{whose} has {as_flag(name)} {before}, not {now}.\n{advice}")


def without(values: Values, names: set[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def to_save(args: Namespace) -> Values:
    return plain(without(vars(args), PER_COMMAND))


def plain(value: Any) -> Any:
    """Convert to plain JSON values: a Path becomes a string, and a tuple a list."""
    return json.loads(json.dumps(value, default=str))


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# The types of the flags. Each converts the text of the command line, or refuses it.


def between(low: float, high: float = 1e18, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        value = kind(text)
        if low <= value <= high:
            return value
        lowest = f"{low:f}" if 0 < low < 1 else low  # 0.000001, not 1e-06
        if high < 1e9:  # a higher limit only guards against overflow, and is not worth showing
            raise ArgumentTypeError(f"must be from {lowest} to {high}, not {text}")
        if value > high:
            raise ArgumentTypeError(f"{text} is too large")
        raise ArgumentTypeError(f"must be {lowest} or more, not {text}")

    return number


whole, count = between(0), between(1)
amount, positive = between(0, kind=float), between(1e-6, kind=float)
side = between(7, 8192)  # px; at 8192, a ResNet's first layer needs 4 GB for a single image
seconds = between(1, 4e9)  # timeouts are counted in nanoseconds, which must fit in 64 bits


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell does not expand the ~ in --data=~/train_lmdb


def device_ids(text: str) -> list[int]:
    ids = [whole(part) for part in text.split(",")]
    if len(set(ids)) < len(ids):
        raise ArgumentTypeError(f"{text} names the same GPU twice")
    return ids


def device(name: str) -> str:
    """Check `is_available`, since `device_count` also counts GPUs that PyTorch cannot use."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [*filter(found.get, found), "cpu"]
    if name not in ("auto", *usable):
        raise ArgumentTypeError(f"PyTorch can use only {' and '.join(usable)} here")
    return usable[0] if name == "auto" else name


# Errors


class UsageError(ValueError):
    """A user's mistake. It ends the program with its message, and without a traceback."""


def explain(error: Exception) -> str | None:
    """The message for an error that the user can fix, or None if the error is a bug."""
    if isinstance(error, UsageError | OSError | ModuleNotFoundError):
        return str(error)
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return "out of memory; lower --batch-size or --image-size"
    return None


@contextmanager
def short_errors() -> Iterator[None]:
    """Exit with status 2 on a user's mistake, and 130 on Ctrl-C. A bug keeps its traceback."""
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if explain(error) is None:
            raise
        print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(2)
