"""Caffe2's 39 flags and the shared ones, and the rules for where they overlap."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from c2_networks import BLOCKS
from plumbing import (
    at_least,
    flag_group,
    new_parser,
    parse_flags,
    short_errors,  # noqa: F401 (also importable from here)
)

SHORT_SIDE = 256  # px; Caffe2 resized every image to this before the crop
MAX_SECONDS = 4_000_000_000  # of a timeout; the clocks that wait count nanoseconds in 64 bits
NO_SUCH_THING = {
    "use_nccl": "GPUs always use NCCL",
    "use_ideep": "PyTorch uses oneDNN on CPUs by itself",
    "float16_compute": "updates stay in float32; --dtype float16 gives half-precision arithmetic",
    "enable_tensor_core": "cuDNN uses Tensor Cores by itself",
    "cudnn_workspace_limit_mb": "PyTorch sizes cuDNN's workspace by itself",
    "distributed_transport": "gloo uses TCP, and NCCL finds InfiniBand by itself",
}


class Config(argparse.Namespace):
    """Everything that `args` holds. `Run` fills flags that were left out: see c2_settings.py."""

    # Flags; --help describes them. Those of NO_SUCH_THING are here too, and nothing reads them.
    train_data: Path
    test_data: Path | None
    db_type: str
    image_size: int
    resize: int
    image_mean_per_channel: list[float]  # None until `Run` fills it in, as are the next two
    image_std_per_channel: list[float]
    epoch_size: int
    test_epoch_size: int | None
    workers: int  # None until `Run.fit_to` chooses
    model: str
    num_layers: int
    resnext_num_groups: int
    resnext_width_per_group: int
    num_channels: int
    num_labels: int
    num_epochs: int
    batch_size: int
    base_learning_rate: float
    weight_decay: float
    eval_batch_stats: bool
    output: Path | None
    resume: bool
    evaluate: Path | None
    max_steps: int | None
    seed: int
    load_model_path: Path | None
    save_model_name: str
    file_store_path: Path | None
    timeout: int
    first_iter_timeout: int
    device: str
    precision: str  # `Run.fit_to` replaces "auto" with its choice
    compile: bool
    use_cpu: bool
    dtype: str | None
    num_gpus: int
    gpus: list[int]  # left out, the first --num_gpus that belong to this process
    num_shards: int  # a launcher's variables replace this and the next
    shard_id: int
    run_id: str | None
    redis_host: str | None
    redis_port: int
    distributed_interfaces: str

    # Derived values, which are no flags. Parsing sets them.
    given: list[str]  # the flags that were typed
    num_devices: int  # in this shard
    local_processes: int  # the devices of all shards on this machine
    launched_with_address: bool  # whether MASTER_ADDR and MASTER_PORT name the rendezvous


def up_to(limit: int) -> Callable[[str], int]:
    def number(text: str) -> int:
        if not 1 <= int(text) <= limit:
            raise argparse.ArgumentTypeError(f"must be from 1 to {limit:,}, not {text}")
        return int(text)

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


def build_parser(description: str | None) -> argparse.ArgumentParser:
    parser = new_parser(description, "--train_data DB [flags]")
    count, amount, seconds = at_least(1), at_least(0, float), up_to(MAX_SECONDS)

    flag = flag_group(parser, "data")
    flag("--train_data", Path, None, "a database of Datum records, or null for synthetic input")
    flag("--test_data", Path, None, "a database to score after each epoch")
    flag("--db_type", str, "lmdb", "format of the databases", choices=["lmdb", "minidb", "leveldb"])
    flag("--image_size", at_least(7), 224, "side of the square crop, in pixels")
    flag("--resize", count, SHORT_SIDE, "short side before the crop; lower it for small images")
    mean = "subtracted from blue, green and red, which run from 0 to 255 (default: 128)"
    flag("--image_mean_per_channel", amount, None, mean, nargs="+")
    std = "standard deviation that then divides blue, green and red (default: 128)"
    flag("--image_std_per_channel", at_least(1e-6, float), None, std, nargs="+")
    flag("--epoch_size", count, None, "images an epoch, over all shards (default: the database's)")
    flag("--test_epoch_size", count, None, "score the first N test records (default: all)")
    flag("--workers", at_least(0), None, "loader processes per device (default: by the cores)")

    flag = flag_group(parser, "network (flags that are left out follow a loaded checkpoint)")
    models = {"choices": ["resnext", "shufflenet"], "nargs": "?", "const": "resnext"}
    flag("--model", str, "resnext", "the network's family", **models)
    flag("--num_layers", int, 50, "depth of a ResNe(X)t", choices=BLOCKS)
    flag("--resnext_num_groups", count, 1, "groups in each 3 x 3 convolution")
    flag("--resnext_width_per_group", count, 64, "channels per group in the first stage")
    flag("--num_channels", up_to(10_000), 3, "input channels; a database gives 3, or 1 for grey")
    flag("--num_labels", at_least(2), 1000, "number of classes, unless the database names them")

    flag = flag_group(parser, "recipe")
    flag("--num_epochs --epochs", count, 1000, "stop after this epoch, loaded ones included")
    flag("--batch_size", count, 32, "images per shard and step, split over its devices")
    flag("--base_learning_rate --lr", amount, 0.1, "learning rate; falls tenfold every 30 epochs")
    flag("--weight_decay", amount, 1e-4, "L2 penalty on weights and BatchNorm's scales")
    flag("--eval-batch-stats", bool, False, "score with each batch's statistics, as Caffe2 did")

    flag = flag_group(parser, "run")
    flag("--output", Path, None, "the run folder (default: runs/caffe2_port/<n>)")
    flag("--resume", bool, False, "continue the run in --output, or the newest, with its settings")
    flag("--evaluate", Path, None, "score this .mdl or .pt on --test_data and stop")
    flag("--max-steps", count, None, "save, validate and stop after step N")
    flag("--seed", at_least(0), 0, "random seed of the weights and the augmentation")
    flag("--load_model_path", Path, None, "start from this .mdl or .pt, at its step")
    flag("--save_model_name", str, "resnext_model", "checkpoints are <NAME>_<epochs done>.pt")
    flag("--file_store_path", Path, None, "a folder for the rendezvous and the checkpoints")
    flag("--timeout", seconds, 60, "seconds allowed for a step, and for the rendezvous")
    flag("--first_iter_timeout", seconds, 1200, "seconds allowed for an epoch's first step")

    flag = flag_group(parser, "machine")
    flag("--device", str, "auto", "where to train", choices=["auto", "cpu", "cuda", "mps"])
    precision = "number format; auto uses mixed precision where the hardware has it"
    flag("--precision", str, "auto", precision, choices=["auto", "fp32", "bf16", "fp16"])
    flag("--compile", bool, False, "compile the network with torch.compile")
    flag("--use_cpu", bool, False, "the same as --device cpu")
    flag("--dtype", str, None, "the same as --precision fp32 or fp16", choices=["float", "float16"])
    flag("--num_gpus", up_to(1024), 1, "devices in this shard, each a process; CPUs too")
    flag("--gpus", device_ids, None, "the GPUs to use, in place of --num_gpus", metavar="ID,ID")

    flag = flag_group(parser, "shards (mpirun and torchrun set the first two)")
    flag("--num_shards", count, 1, "machines that train together")
    flag("--shard_id", at_least(0), 0, "this machine's number among the shards, from 0")
    flag("--run_id", str, None, "tells this job's rendezvous from those of others")
    flag("--redis_host", str, None, "rendezvous through this Redis server, not through files")
    flag("--redis_port", up_to(65_535), 6379, "port of the Redis server")
    flag("--distributed_interfaces", str, "", "network interfaces; the first is used")

    flag = flag_group(parser, "accepted with a notice, since PyTorch has no such thing")
    ignored = {name: f"has no effect: {reason}" for name, reason in NO_SUCH_THING.items()}
    for name in ("use_nccl", "float16_compute", "enable_tensor_core"):
        flag(f"--{name}", bool, False, ignored[name])
    flag("--use_ideep", boolean, False, ignored["use_ideep"], metavar="BOOL")
    flag("--cudnn_workspace_limit_mb", int, 64, ignored["cudnn_workspace_limit_mb"])
    transports = ["tcp", "ibverbs"]
    flag(
        "--distributed_transport", str, "tcp", ignored["distributed_transport"], choices=transports
    )
    return parser


def parse_and_reconcile(parser: argparse.ArgumentParser, argv: Sequence[str] | None) -> Config:
    """Parse the flags, translate Caffe2's names for shared ones, and follow a launcher."""
    args = parse_flags(parser, argv, Config())
    if args.evaluate and not args.test_data:
        parser.error("--evaluate needs --test_data")
    if not args.evaluate and not args.train_data:
        parser.error("--train_data is required")
    if args.evaluate and args.resume:
        parser.error("--evaluate and --resume exclude each other")
    if args.resume and (args.load_model_path or args.file_store_path) and not args.output:
        parser.error("here --resume needs --output: the newest run may be another job's")
    if Path(args.save_model_name).name != args.save_model_name:
        parser.error("--save_model_name is a name; its folder is --output or --file_store_path")

    if args.use_cpu:
        if args.device not in ("auto", "cpu"):
            parser.error(f"--use_cpu contradicts --device {args.device}")
        args.device = "cpu"
    if args.dtype:
        precision = "fp32" if args.dtype == "float" else "fp16"
        if args.precision not in ("auto", precision):
            parser.error(f"--dtype contradicts --precision {args.precision}")
        args.precision = precision
        args.given = sorted({*args.given, "precision"})

    vars(args).update(_place_in_job(args))
    if "LOCAL_RANK" in os.environ and args.num_devices > 1:
        parser.error("under torchrun each process is a shard with one device; use --nproc-per-node")
    if args.shard_id >= args.num_shards:
        parser.error(f"--shard_id must be below --num_shards {args.num_shards}")
    return args


def _place_in_job(args: Config) -> dict[str, Any]:
    """This shard's number and devices. A launcher's variables win over the flags."""
    if "WORLD_SIZE" in os.environ and "LOCAL_RANK" in os.environ:  # torchrun
        names = ["WORLD_SIZE", "RANK", "LOCAL_WORLD_SIZE", "LOCAL_RANK"]
    else:
        names = [f"OMPI_COMM_WORLD_{each}" for each in ("SIZE", "RANK", "LOCAL_SIZE", "LOCAL_RANK")]
    launched = names[0] in os.environ
    defaults = [args.num_shards, args.shard_id, 1, 0]
    num_shards, shard_id, local_shards, local_shard = (
        int(os.environ.get(name, default)) for name, default in zip(names, defaults)
    )
    first_gpu = local_shard * args.num_gpus
    gpus = args.gpus or list(range(first_gpu, first_gpu + args.num_gpus))
    job_name = os.environ.get("PMIX_NAMESPACE") if launched else None  # mpirun's
    return {
        "num_shards": num_shards,
        "shard_id": shard_id,
        "run_id": args.run_id or job_name,
        "gpus": gpus,
        "num_devices": len(gpus),
        "local_processes": local_shards * len(gpus),
        "launched_with_address": launched and {"MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys(),
    }
