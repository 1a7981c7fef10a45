"""Every flag, declared once: Caffe2's 39, and those that all five examples have.

Unless it says otherwise, a flag is FIXED, as part of the recipe: it is saved in the checkpoint,
inherited by a resume, --evaluate and export.py, and refused if a resume contradicts it.
A resume inherits one that is KEPT, but may change it. One that is FREE holds for one command.
"""

from __future__ import annotations

import argparse
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from plumbing import AMOUNT, COUNT, FREE, KEPT, WHOLE, UsageError, at_least, flag

RUNS = Path("runs/caffe2_port")
SHORT_SIDE = 256  # px; Caffe2 resized every image to this before the crop
CAFFE2_EPOCH_SIZE = 1_500_000
SIDE = at_least(7, high=8192)  # px; one image of the largest takes 4 GB in a ResNet's first layer
SECONDS = at_least(1, high=4e9)  # the clocks that wait count nanoseconds in 64 bits

NO_EFFECT = {
    "use_nccl": "GPUs always use NCCL",
    "use_ideep": "PyTorch uses oneDNN on CPUs by itself",
    "float16_compute": "updates stay in float32; --dtype float16 gives half-precision arithmetic",
    "enable_tensor_core": "cuDNN uses Tensor Cores by itself",
    "cudnn_workspace_limit_mb": "PyTorch sizes cuDNN's workspace by itself",
    "distributed_transport": "gloo uses TCP, and NCCL finds InfiniBand by itself",
}


def boolean(text: str) -> bool:
    if text.lower() not in ("true", "yes", "1", "false", "no", "0", ""):
        raise argparse.ArgumentTypeError(f"must be true or false, not {text}")
    return text.lower() in ("true", "yes", "1")


def device_ids(text: str) -> list[int]:
    ids = [int(part) for part in text.split(",")]
    if len(set(ids)) < len(ids) or min(ids) < 0:
        raise argparse.ArgumentTypeError(f"must be different ids from 0 up, not {text}")
    return ids


# fmt: off
@dataclass(frozen=True)
class Config:
    """What the seams get as `args`."""

    train_data: Path = flag(None, "a database of Datum records, as make_db.py writes, or null for synthetic input",
        "--data", title="data", resume=FREE)
    test_data: Path | None = flag(None, "a database to score after each epoch", resume=FREE)
    db_type: str = flag("lmdb", "format of the databases", choices=["lmdb", "minidb", "leveldb"], resume=FREE)
    shuffle: bool | None = flag(None,
        "read each pass in a new order, not in the stored one as Caffe2 did (default: if it is sorted by class)")
    epoch_size: int = flag(None, "images in an epoch, over all shards (default: the database's)", type=COUNT)
    test_epoch_size: int | None = flag(None, "score the first N test records (default: all)", type=COUNT, resume=KEPT)
    workers: int | None = flag(None, "loader processes for each device (default: by the cores)", type=WHOLE, resume=FREE)

    image_size: int = flag(224, "side of the square crop, in px", title="preprocessing", type=SIDE)
    resize: int = flag(SHORT_SIDE, "short side before the crop, in px; lower it for small images",
        type=at_least(1, high=8192))
    image_mean_per_channel: tuple[float, ...] = flag(None, "of blue, green and red, from 0 to 255 (default: 128)",
        type=AMOUNT)
    image_std_per_channel: tuple[float, ...] = flag(None, "of blue, green and red, from 0 to 255 (default: 128)",
        type=at_least(1e-6, float))

    model: str = flag("resnext", "the network's family",
        title="model (a checkpoint brings its own)", choices=["resnext", "shufflenet"], nargs="?", const="resnext")
    num_layers: int = flag(50, "depth of a ResNe(X)t", choices=[18, 34, 50, 101, 152, 200])
    resnext_num_groups: int = flag(1, "groups in each 3 x 3 convolution", type=COUNT)
    resnext_width_per_group: int = flag(64, "channels per group in the first stage", type=COUNT)
    num_channels: int = flag(3, "input channels; a database gives 3, or 1 for grey", type=at_least(1, high=10_000))
    num_labels: int = flag(1000, "number of classes, unless the database names them", type=at_least(2))

    num_epochs: int = flag(1000, "stop after this epoch, loaded ones included", "--epochs",
        title="training", type=COUNT, resume=KEPT)
    batch_size: int = flag(32, "images per shard and step, split over its devices", type=COUNT)
    base_learning_rate: float = flag(0.1, "learning rate; it falls tenfold every 30 epochs", "--lr", type=AMOUNT)
    weight_decay: float = flag(1e-4, "L2 penalty on weights and BatchNorm's scales", type=AMOUNT)
    eval_batch_stats: bool = flag(False, "score with each batch's BatchNorm statistics, as Caffe2 did", resume=KEPT)
    seed: int = flag(0, "random seed of the weights, the order and the augmentation", type=WHOLE)

    output: Path = flag(None, f"the run folder (default: {RUNS}/<n>)", title="the run", resume=FREE)
    resume: bool = flag(False, "continue the run in --output, or the newest, with its settings", resume=FREE)
    evaluate: Path | None = flag(None, "score this .mdl or .pt on --test-data and stop", resume=FREE)
    max_steps: int | None = flag(None, "save, validate and stop after step N", type=COUNT, resume=FREE)
    load_model_path: Path | None = flag(None, "start from this .mdl or .pt, with its momentum and at its step",
        "--weights", resume=KEPT)
    save_model_name: str = flag("resnext_model", "checkpoints are <NAME>_<epochs done>.pt", resume=FREE)
    file_store_path: Path | None = flag(None, "a folder for the checkpoints, and for shards to meet in", resume=FREE)
    checkpoint_seconds: float = flag(300, "most seconds between two saves", type=AMOUNT, resume=FREE)
    timeout: int = flag(60, "seconds allowed for a step, and for shards to meet; a late step prints "
        "'Timeout' and its stack, and ends the run", type=SECONDS, resume=FREE)
    first_iter_timeout: int = flag(1200, "seconds allowed for an epoch's first step", type=SECONDS, resume=FREE)
    tensorboard: bool = flag(False, "also log for TensorBoard, in the run folder", resume=KEPT)
    wandb: bool = flag(False, "also log to Weights & Biases", resume=KEPT)

    device: str = flag("auto", "where to train",
        title="the machine", choices=["auto", "cpu", "cuda", "mps"], resume=FREE)
    precision: str = flag("auto", "number format; auto takes mixed precision where it pays",
        choices=["auto", "fp32", "bf16", "fp16"], resume=KEPT)
    compile: bool = flag(False, "compile the model with torch.compile", resume=FREE)
    use_cpu: bool = flag(False, "the same as --device cpu", resume=FREE)
    dtype: str | None = flag(None, "the same as --precision fp32 or fp16", choices=["float", "float16"], resume=FREE)
    num_gpus: int = flag(1, "devices in this shard, each with a process; CPUs too",
        type=at_least(1, high=1024), resume=FREE)
    gpus: tuple[int, ...] = flag(None, "the GPUs to use, in place of --num-gpus",
        type=device_ids, nargs=None, metavar="ID,ID", resume=FREE)

    num_shards: int = flag(1, "machines that train together",
        title="shards (mpirun and torchrun set the first two)", type=COUNT, resume=FREE)
    shard_id: int = flag(0, "this machine's number among the shards, from 0", type=WHOLE, resume=FREE)
    run_id: str | None = flag(None, "tells this job's shards from those of others", resume=FREE)
    redis_host: str | None = flag(None, "meet through this Redis server, not through files", resume=FREE)
    redis_port: int = flag(6379, "port of the Redis server", type=at_least(1, high=65_535), resume=FREE)
    distributed_interfaces: str = flag("", "network interfaces, with commas; the first is used", resume=FREE)

    use_nccl: bool = flag(False, NO_EFFECT["use_nccl"], title="accepted, but without effect", resume=FREE)
    use_ideep: Any = flag(False, NO_EFFECT["use_ideep"], type=boolean, metavar="BOOL", resume=FREE)
    float16_compute: bool = flag(False, NO_EFFECT["float16_compute"], resume=FREE)
    enable_tensor_core: bool = flag(False, NO_EFFECT["enable_tensor_core"], resume=FREE)
    cudnn_workspace_limit_mb: int = flag(64, NO_EFFECT["cudnn_workspace_limit_mb"], resume=FREE)
    distributed_transport: str = flag("tcp", NO_EFFECT["distributed_transport"], choices=["tcp", "ibverbs"], resume=FREE)
    # fmt: on

    @property
    def device_batch_size(self) -> int:
        return self.batch_size // self.num_gpus

    @property
    def global_batch_size(self) -> int:
        return self.batch_size * self.num_shards

    @property
    def steps_per_epoch(self) -> int:
        return self.epoch_size // self.global_batch_size

    @property
    def last_step(self) -> int:
        """Where this command stops."""
        total = self.num_epochs * self.steps_per_epoch
        return min(total, self.max_steps or total)


def spelt(name: str) -> str:
    """A field's flag, for a message."""
    return f"--{name.replace('_', '-')}"


def with_hyphens(word: str) -> str:
    """Caffe2 wrote its flags with underscores. A value after `=` stays as it is."""
    name, equals, value = word.partition("=")
    return name.replace("_", "-") + equals + value if word.startswith("--") else word


def translated(typed: dict[str, Any]) -> dict[str, Any]:
    """The typed flags, with what Caffe2's --use_cpu and --dtype say of the device and precision."""
    args, values = Config(**typed), dict(typed)
    if args.use_cpu:
        if args.device not in ("auto", "cpu"):
            raise UsageError(f"--use-cpu contradicts --device {args.device}")
        values["device"] = "cpu"
    if args.dtype:
        values["precision"] = "fp32" if args.dtype == "float" else "fp16"
        if args.precision not in ("auto", values["precision"]):
            raise UsageError(f"--dtype contradicts --precision {args.precision}")
    return values


def check_command(args: Config) -> None:
    """Refuse flags that cannot go together, whatever the files hold."""
    if args.evaluate and not args.test_data:
        raise UsageError("--evaluate needs --test-data")
    if not args.evaluate and not args.train_data:
        raise UsageError("name the training database: train.py --train-data DB [flags]")
    if args.evaluate and args.resume:
        raise UsageError("--evaluate and --resume exclude each other")
    if args.resume and (args.load_model_path or args.file_store_path) and not args.output:
        raise UsageError("here --resume needs --output: the newest run may be another job's")
    if Path(args.save_model_name).name != args.save_model_name:
        raise UsageError("--save-model-name is a name; its folder is --output or --file-store-path")
    if args.shard_id >= args.num_shards:
        raise UsageError(f"--shard-id must be below --num-shards {args.num_shards}")


def resolve(typed: dict[str, Any], source: dict[str, Any]) -> Config:
    """The typed flags, over those of the `source` (a checkpoint), over the defaults."""
    values = {**source, **typed}
    channels = values.get("num_channels", Config.num_channels)
    for name in ("image_mean_per_channel", "image_std_per_channel"):
        if len(values.setdefault(name, (128.0,) * channels)) != channels:
            raise UsageError(f"{spelt(name)} needs a value for each of {channels} channels")
    args = Config(**values)
    if args.batch_size % args.num_gpus:
        raise UsageError(f"{args.num_gpus} devices cannot split --batch-size {args.batch_size}")
    return args
