"""Caffe2's 39 flags and the shared ones, and the rules for where they meet."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from c2_networks import BLOCKS

NO_SUCH_THING = {
    "use_nccl": "GPUs always use NCCL",
    "use_ideep": "PyTorch uses oneDNN on CPUs by itself",
    "float16_compute": "updates stay in float32; --dtype float16 gives half-precision arithmetic",
    "enable_tensor_core": "cuDNN uses Tensor Cores by itself",
    "cudnn_workspace_limit_mb": "PyTorch sizes cuDNN's workspace by itself",
    "distributed_transport": "gloo uses TCP, and NCCL finds InfiniBand by itself",
}


def at_least(low: float, kind: type = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not low <= kind(text) <= 1e18:
            raise argparse.ArgumentTypeError(f"must be from {low} to 1e18, not {text}")
        return kind(text)

    return number


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0", ""):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text}")
    return text.lower() in ("true", "yes", "1")


def device_ids(text: str) -> list[int]:
    ids = [int(part) for part in text.split(",")]
    if len(set(ids)) < len(ids) or min(ids) < 0:
        raise argparse.ArgumentTypeError(f"must be different ids from 0 up, not {text}")
    return ids


def flag_group(parser: argparse.ArgumentParser, title: str) -> Callable[..., None]:
    """Give a function that declares a flag in one line. Hyphens work in place of underscores."""
    group = parser.add_argument_group(title)

    def flag(names: str, kind: Any, default: Any, text: str, **more: Any) -> None:
        spellings = [each for name in names.split() for each in (name, name.replace("_", "-"))]
        if kind is bool:
            more["action"] = "store_true"
        else:
            metavar = None if "choices" in more else {Path: "PATH", str: "NAME"}.get(kind, "N")
            more = {"type": kind, "metavar": metavar, **more}
            text += " (default: %(default)s)" if default not in (None, "", []) else ""
        group.add_argument(*dict.fromkeys(spellings), default=default, help=text, **more)

    return flag


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        usage="%(prog)s --train_data DB [flags]",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    count, amount = at_least(1), at_least(0, float)

    flag = flag_group(parser, "data")
    flag("--train_data", Path, None, "a database of Datum records, or null for synthetic input")
    flag("--test_data", Path, None, "a database to score after each epoch")
    flag("--db_type", str, "lmdb", "of both", choices=["lmdb", "minidb", "leveldb"])
    flag("--image_size", at_least(7), 224, "the side of the crop")
    flag("--image_mean_per_channel", amount, None, "blue, green, red (default: 128)", nargs="+")
    flag("--image_std_per_channel", at_least(1e-6, float), None, "(default: 128)", nargs="+")
    flag("--epoch_size", count, None, "pictures over all shards (default: the database's size)")
    flag("--test_epoch_size", count, None, "score the first N records (default: all)")
    flag("--workers", at_least(0), None, "loader processes per device (default: by the cores)")

    flag = flag_group(parser, "network (unset flags follow a loaded checkpoint)")
    models = {"choices": ["resnext", "shufflenet"], "nargs": "?", "const": "resnext"}
    flag("--model", str, "resnext", "the family", **models)
    flag("--num_layers", int, 50, "ResNe(X)t's depth", choices=BLOCKS)
    flag("--resnext_num_groups", count, 1, "groups in each 3 x 3 convolution")
    flag("--resnext_width_per_group", count, 64, "channels per group in the first stage")
    flag("--num_channels", count, 3, "of the input; a database gives 3, or 1 for grey")
    flag("--num_labels", at_least(2), 1000, "classes, unless the database names them")

    flag = flag_group(parser, "recipe")
    flag("--num_epochs --epochs", count, 1000, "stop after this epoch, loaded ones included")
    flag("--batch_size", count, 32, "per shard, split over its devices")
    flag("--base_learning_rate --lr", amount, 0.1, "falls tenfold every 30 epochs")
    flag("--weight_decay", amount, 1e-4, "on weights and BatchNorm's scales")
    flag("--eval-batch-stats", bool, False, "score with each batch's statistics, as Caffe2 did")

    flag = flag_group(parser, "run")
    flag("--output", Path, None, "run folder (default: runs/caffe2_port/<n>)")
    flag("--resume", bool, False, "go on from --output, or from the newest run")
    flag("--evaluate", Path, None, "score this .mdl or .pt on --test_data and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "of the weights and the augmentation")
    flag("--load_model_path", Path, None, "go on from this .mdl or .pt")
    flag("--save_model_name", str, "resnext_model", "checkpoints are <NAME>_<epochs done>.pt")
    flag("--file_store_path", Path, None, "where shards meet; if given, checkpoints go there too")
    flag("--timeout", count, 60, "seconds allowed for a step, and for the shards to meet")
    flag("--first_iter_timeout", count, 1200, "seconds allowed for an epoch's first step")

    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    flag("--precision", str, "auto", "of the arithmetic", choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "use torch.compile")
    flag("--use_cpu", bool, False, "the same as --device cpu")
    flag("--dtype", str, None, "the same as --precision fp32 or fp16", choices=["float", "float16"])
    flag("--num_gpus", count, 1, "devices in this shard, each a process; CPUs too")
    flag("--gpus", device_ids, None, "their ids, which win over --num_gpus", metavar="ID,ID")

    flag = flag_group(parser, "shards (mpirun and torchrun set the first two)")
    flag("--num_shards", count, 1, "machines that train together")
    flag("--shard_id", at_least(0), 0, "this one's place among them")
    flag("--run_id", str, None, "tells this job's rendezvous from those of others")
    flag("--redis_host", str, None, "meet through Redis, not through files")
    flag("--redis_port", count, 6379, "its port")
    flag("--distributed_interfaces", str, "", "network interfaces; the first is used")

    flag = flag_group(parser, "accepted with a notice, since PyTorch has no such thing")
    for name in ("use_nccl", "float16_compute", "enable_tensor_core"):
        flag(f"--{name}", bool, False, NO_SUCH_THING[name])
    flag("--use_ideep", boolean, False, NO_SUCH_THING["use_ideep"], metavar="BOOL")
    flag("--cudnn_workspace_limit_mb", int, 64, NO_SUCH_THING["cudnn_workspace_limit_mb"])
    notice = NO_SUCH_THING["distributed_transport"]
    flag("--distributed_transport", str, "tcp", notice, choices=["tcp", "ibverbs"])
    return parser


def parse_and_reconcile(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None
) -> argparse.Namespace:
    args = parser.parse_args(argv)
    # Parsing into a namespace that is already filled shows which flags were really given.
    given = parser.parse_args(argv, argparse.Namespace(**dict.fromkeys(vars(args))))
    args.given = [name for name, value in vars(given).items() if value is not None]
    if not (args.test_data if args.evaluate else args.train_data):
        parser.error(
            "--evaluate needs --test_data" if args.evaluate else "--train_data is required"
        )
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    if args.resume and (args.load_model_path or args.file_store_path) and not args.output:
        parser.error("here --resume needs --output: the newest run may be another job's")
    if Path(args.save_model_name).name != args.save_model_name:
        parser.error("--save_model_name is a name; its folder is --output or --file_store_path")

    device = "cpu" if args.use_cpu else None
    precision = {"float": "fp32", "float16": "fp16"}.get(args.dtype)
    for old, new, value in (("use_cpu", "device", device), ("dtype", "precision", precision)):
        if value and getattr(args, new) not in ("auto", value):
            parser.error(f"--{old} contradicts --{new} {getattr(args, new)}")
        setattr(args, new, value or getattr(args, new))

    _follow_launcher(args)
    if "LOCAL_RANK" in os.environ and args.num_devices > 1:
        parser.error("under torchrun each process is a shard with one device; use --nproc-per-node")
    if args.shard_id >= args.num_shards:
        parser.error(f"--shard_id must be below --num_shards {args.num_shards}")
    return args


def _follow_launcher(args: argparse.Namespace) -> None:
    """The launcher's word comes first, before anything is derived from the shard count."""
    variables, local_rank, args.launched_with_address = os.environ, 0, False
    for prefix, size in (("", "WORLD_SIZE"), ("OMPI_COMM_WORLD_", "SIZE")):
        if f"{prefix}{size}" in variables and (prefix or "LOCAL_RANK" in variables):
            args.num_shards, args.shard_id = (
                int(variables[prefix + key]) for key in (size, "RANK")
            )
            local_rank = int(variables.get(f"{prefix}LOCAL_RANK", 0))
            args.launched_with_address = {"MASTER_ADDR", "MASTER_PORT"} <= variables.keys()
            args.run_id = args.run_id or variables.get("PMIX_NAMESPACE")  # mpirun's job name
            break
    args.gpus = args.gpus or [local_rank * args.num_gpus + index for index in range(args.num_gpus)]
    args.num_devices = len(args.gpus)
    local_shards = variables.get("LOCAL_WORLD_SIZE", variables.get("OMPI_COMM_WORLD_LOCAL_SIZE", 1))
    args.local_processes = int(local_shards) * args.num_devices


@contextmanager
def short_errors(*kinds: type[Exception]) -> Iterator[None]:
    """End with the message and status 2 on these errors. Any other is a bug: it keeps its trace."""
    try:
        yield
    except kinds as error:
        print(f"error: {error}", file=sys.stderr, flush=True)
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        print("interrupted; --resume goes on from the last checkpoint", file=sys.stderr)
        raise SystemExit(130) from None
