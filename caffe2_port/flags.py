"""The command line: Caffe2's 39 flags, and ours. To add one, call add_argument in build_parser.

Every flag is saved in the checkpoint, and a resume, --evaluate and export.py inherit it from
there. List it in PER_COMMAND if it should not be saved, or in MAY_CHANGE if a resume may change it.

Some defaults depend on the database or the checkpoint. Once we know them, we give them to the
parser and parse again. So what the user typed always wins, and nothing assigns to `args`.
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
Values = dict[str, Any]  # of some flags, by their names in `args`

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
# These flags hold for one command, and are not saved.
PER_COMMAND = {
    "train_data", "test_data", "db_type", "output", "resume", "evaluate", "max_steps",
    "save_model_name", "file_store_path", "checkpoint_seconds", "timeout", "first_iter_timeout",
    "device", "dtype", "workers", "compile", "num_gpus", "gpus", "num_shards", "shard_id",
    "run_id", "redis_host", "redis_port", "distributed_interfaces", *NO_EFFECT,
}  # fmt: skip
# Of the saved flags, a resume may change only these, and --load-model-path brings only the others.
SCORING = {"test_epoch_size", "eval_batch_stats", "score_copies"}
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
    add("--train-data", "--data", type=path, help="a database, or null for synthetic input")
    add("--test-data", type=path, help="a database to score after each epoch")
    add("--db-type", choices=["lmdb", "minidb", "leveldb"], default="lmdb", help="their format")
    add("--shuffle", action=switch, help="reorder each pass; by default if it is sorted by class")
    add("--epoch-size", type=count, help="images in an epoch; by default the database's")
    add("--test-epoch-size", type=count, help="score only this many test records, the first")
    add("--score-copies", action=switch, default=False, help="also score images it has trained on")
    add("--workers", type=whole, help="loader processes for each device")

    add_input_flags(parser)

    add = parser.add_argument_group("model (a checkpoint brings its own)").add_argument
    families, depths = ["resnext", "shufflenet"], [18, 34, 50, 101, 152, 200]
    add("--model", choices=families, nargs="?", const="resnext", default="resnext", help="family")
    add("--num-layers", type=int, choices=depths, default=50, help="depth of a ResNe(X)t")
    add("--resnext-num-groups", type=count, default=1, help="groups in each 3 x 3 convolution")
    add("--resnext-width-per-group", type=count, default=64, help="channels, in the first stage")
    add("--num-channels", type=between(1, 10_000), default=3, help="of the input; 1 is grey")
    add("--num-labels", type=between(2), default=1000, help="classes, if no database names them")

    add = parser.add_argument_group("training").add_argument
    add("--num-epochs", "--epochs", type=count, default=1000, help="counting the loaded ones")
    add("--batch-size", type=count, default=32, help="images in a step, on each shard")
    add("--base-learning-rate", "--lr", type=amount, default=0.1, help="until the 30th epoch")
    add("--weight-decay", type=amount, default=1e-4, help="of weights and BatchNorm's scales")
    add("--eval-batch-stats", action=switch, default=False, help="validate as Caffe2 did")
    add("--seed", type=whole, default=0, help="for the weights, the order and the augmentation")

    add = parser.add_argument_group("the run").add_argument
    add("--output", type=path, help=f"the run folder; by default a new one in {RUNS}")
    add("--resume", action="store_true", help="continue the run in --output, or the newest")
    add("--load-model-path", "--weights", type=path, help="start from this .mdl or .pt")
    add("--evaluate", type=path, metavar="CHECKPOINT", help="score this .mdl or .pt and stop")
    add("--max-steps", type=count, help="validate and stop after this step")
    add("--save-model-name", default="resnext_model", help="checkpoints are <this>_<epochs>.pt")
    add("--file-store-path", type=path, help="a folder for checkpoints, and for shards to meet in")
    add("--checkpoint-seconds", type=amount, default=300, help="most seconds between saves")
    add("--timeout", type=seconds, default=60, help="seconds for a step, and for shards to meet")
    add("--first-iter-timeout", type=seconds, default=1200, help="seconds for an epoch's first")
    add("--tensorboard", action=switch, default=False, help="also log for TensorBoard")
    add("--wandb", action=switch, default=False, help="also log to Weights & Biases")

    add = parser.add_argument_group("the machine").add_argument
    add("--device", type=device, default="auto", help="auto, cpu, cuda or mps")
    add("--use-cpu", dest="device", action="store_const", const="cpu", help="as --device cpu")
    add("--precision", choices=["auto", "fp32", "bf16", "fp16"], default="auto", help="in training")
    add("--dtype", choices=["float", "float16"], help="Caffe2's names for fp32 and fp16")
    add("--compile", action=switch, default=False, help="use torch.compile")
    add("--num-gpus", type=between(1, 1024), default=1, help="devices in this shard; CPUs too")
    add("--gpus", type=device_ids, metavar="ID,ID", help="the GPUs to use, in place of --num-gpus")

    add = parser.add_argument_group("shards (mpirun and torchrun set the first two)").add_argument
    add("--num-shards", type=count, default=1, help="machines that train together")
    add("--shard-id", type=whole, default=0, help="this machine's number among them, from 0")
    add("--run-id", help="tells this job's shards from those of others")
    add("--redis-host", help="meet through this Redis server, not through files")
    add("--redis-port", type=between(1, 65_535), default=6379, help="the server's port")
    add("--distributed-interfaces", default="", help="network interfaces; the first is used")

    add = parser.add_argument_group("accepted, but without effect").add_argument
    add("--use-nccl", action="store_true")
    add("--use-ideep", default=False, metavar="BOOL")
    add("--float16-compute", action="store_true")
    add("--enable-tensor-core", action="store_true")
    add("--cudnn-workspace-limit-mb", type=int, default=64, metavar="N")
    add("--distributed-transport", choices=["tcp", "ibverbs"], default="tcp")
    return parser


class HelpWithDefaults(argparse.RawDescriptionHelpFormatter):
    def _get_help_string(self, action: argparse.Action) -> str | None:
        has_default = action.default not in (None, False, "", argparse.SUPPRESS)
        return f"{action.help} (default: %(default)s)" if has_default else action.help


def add_input_flags(parser: ArgumentParser) -> None:
    """How an image becomes the model's input. A .mdl does not record these."""
    add = parser.add_argument_group("preprocessing").add_argument
    add("--image-size", type=side, default=224, help="side of the square crop, in pixels")
    add("--resize", type=between(1, 8192), default=SHORT_SIDE, help="short side before the crop")
    levels = "of blue, green and red, from 0 to 255; by default 128"
    add("--image-mean-per-channel", type=amount, nargs="+", metavar="N", help=levels)
    add("--image-std-per-channel", type=positive, nargs="+", metavar="N", help=levels)


# The layers of defaults


def typed_flags(argv: Argv, description: str | None = None) -> Values:
    """Only the flags that stand on the command line."""
    parser = lenient_parser(description)
    unset = Namespace(**dict.fromkeys(vars(parser.parse_args([]))))  # no default replaces a None
    values = vars(parser.parse_args(as_declared(argv, parser), unset))
    typed = {name: value for name, value in values.items() if value is not None}
    if "dtype" in typed:
        precision = "fp32" if typed.pop("dtype") == "float" else "fp16"
        if typed.get("precision", "auto") not in ("auto", precision):
            raise UsageError(f"--dtype contradicts --precision {typed['precision']}")
        typed["precision"] = precision
    return typed


def as_declared(argv: Argv, parser: ArgumentParser) -> list[str]:
    """Caffe2 wrote its flags with underscores, so take either those or hyphens."""
    declared = {flag.replace("_", "-"): flag for flag in parser._option_string_actions}
    words = (word.partition("=") for word in (sys.argv[1:] if argv is None else argv))
    return [declared.get(name.replace("_", "-"), name) + sign + rest for name, sign, rest in words]


def lenient_parser(description: str | None = None) -> ArgumentParser:
    """A checkpoint may supply a flag that is `required`, so `check_complete` asks for it later."""
    parser = build_parser(description)
    for action in parser._actions:  # argparse has no public list of its flags
        action.required = False
    return parser


def parse(typed: Values, defaults: Values | None = None) -> Namespace:
    """All flags: the typed ones, over these defaults, over the parser's own."""
    parser, defaults = lenient_parser(), dict(defaults or {})
    if unknown := defaults.keys() - vars(parser.parse_args([])).keys():
        raise UsageError(
            f"the checkpoint was trained with {as_flag(min(unknown))}, which flags.py lacks; "
            "use the scripts of the project that wrote it"
        )
    # A file holds a path as text. argparse converts one such default back, but not a list.
    for action in parser._actions:
        if action.type in (Path, path) and isinstance(defaults.get(action.dest), list):
            defaults[action.dest] = [Path(each) for each in defaults[action.dest]]
    channels = (defaults | typed).get("num_channels", parser.get_default("num_channels"))
    for name in PER_CHANNEL:
        defaults.setdefault(name, parser.get_default(name) or [128.0] * channels)
    parser.set_defaults(**defaults)
    return parser.parse_args([], Namespace(**typed))


def check_command(args: Namespace) -> None:
    """Refuse flags that cannot go together, whatever the files hold."""
    if args.evaluate and (args.resume or not args.test_data):
        raise UsageError("--evaluate needs --test-data, and takes no --resume")
    if not args.evaluate and not args.train_data:
        raise UsageError("name the training database: train.py --train-data DB [flags]")
    if args.resume and (args.load_model_path or args.file_store_path) and not args.output:
        raise UsageError("here --resume needs --output: the newest run may be another job's")
    if Path(args.save_model_name).name != args.save_model_name:
        raise UsageError("--save-model-name is a name; its folder is --output or --file-store-path")
    if args.shard_id >= args.num_shards:
        raise UsageError(f"--shard-id must be below --num-shards {args.num_shards}")


def check_complete(args: Namespace) -> None:
    """Refuse what is still missing once the checkpoint has given its flags."""
    for name in PER_CHANNEL:
        if len(getattr(args, name)) != args.num_channels:
            raise UsageError(f"{as_flag(name)} needs {args.num_channels} values, one per channel")
    for action in build_parser()._actions:
        if action.required and getattr(args, action.dest) is None:
            raise UsageError(f"{action.option_strings[0]} is required")


def refuse_changes(values: Values, fixed: Values, whose: str, advice: str) -> None:
    for name, before in plain(fixed).items():
        if (now := plain(values.get(name, before))) != before:
            raise UsageError(f"{whose} has {as_flag(name)} {before}, not {now}.\n{advice}")


def without(values: Values, names: set[str]) -> Values:
    return {name: value for name, value in values.items() if name not in names}


def to_save(args: Namespace) -> Values:
    return plain(without(vars(args), PER_COMMAND))


def plain(value: Any) -> Any:
    """The value as a file can hold it: a Path becomes text, and a tuple a list."""
    return json.loads(json.dumps(value, default=str))


def as_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


# The types of the flags. Each converts the text of the command line, or refuses it.


def between(low: float, high: float = 1e18, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        if not low <= kind(text) <= high:
            raise ArgumentTypeError(f"must be from {low} to {high:g}, not {text}")
        return kind(text)

    return number


whole, count = between(0), between(1)
amount, positive = between(0, kind=float), between(1e-6, kind=float)
side = between(7, 8192)  # px; one image of the largest takes 4 GB in a ResNet's first layer
seconds = between(1, 4e9)  # the clocks that wait count nanoseconds in 64 bits


def path(text: str) -> Path:
    return Path(text).expanduser()  # a shell leaves the ~ in --data=~/train_lmdb


def device_ids(text: str) -> list[int]:
    ids = [whole(part) for part in text.split(",")]
    if len(set(ids)) < len(ids):
        raise ArgumentTypeError(f"must be different ids, not {text}")
    return ids


def device(name: str) -> str:
    """PyTorch can count a GPU that it cannot use, so ask whether one is available."""
    found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
    usable = [*filter(found.get, found), "cpu"]
    if name not in ("auto", *usable):
        raise ArgumentTypeError(f"PyTorch can use only {' and '.join(usable)} here")
    return usable[0] if name == "auto" else name


# Errors


class UsageError(ValueError):
    """A user's mistake. It ends the program with its message, and without a traceback."""


def explain(error: Exception) -> str | None:
    """The message for an error that the user can mend. A bug has none, and keeps its traceback."""
    if isinstance(error, UsageError | OSError | ModuleNotFoundError):
        return str(error)
    if isinstance(error, MemoryError) or OUT_OF_MEMORY.search(str(error)):
        return "out of memory; lower --batch-size or --image-size"
    return None


@contextmanager
def short_errors() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if explain(error) is None:
            raise
        print(f"error: {explain(error)}", file=sys.stderr)
        sys.exit(2)
