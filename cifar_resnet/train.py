"""Train a small ResNet on CIFAR-10, in one process or data-parallel in several.

python train.py --recipe quick
python train.py --num-replicas 2
torchrun --standalone --nproc-per-node 2 train.py
python train.py --evaluate runs/cifar_resnet/1/checkpoint-instance-0.pt
"""

from __future__ import annotations

import os
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

sys.path[:0] = [str(Path(__file__).resolve().parent), str(Path(__file__).resolve().parents[1])]

import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, it would keep the process group alive past its end
import torch.multiprocessing as mp
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from common.locking import read_result  # copy common/ with this folder
from common.meters import ScoreMeter, Scores, Throughput

from cifar_batches import EpochBatches
from cifar_datasets import load_dataset
from cifar_files import Split
from cifar_flags import Config, add_device_flags, build_parser, parse_with_recipe
from cifar_machine import choose_precision, tune
from cifar_model import build_model
from cifar_optim import MuonSGD, learning_rate, parameter_groups
from cifar_run import Run
from cifar_validation import score_share
from cuda_graph import GraphedStep
from plumbing import (
    PEER_ERRORS,  # noqa: F401 (also importable from here)
    SIGTERM_STATUS,
    Sigterm,
    UsageError,
    agreed_precision,
    autocast,
    choose_device,
    flag_group,
    naming_lost_peers,
    safe_printing,
    short_errors,
)
from seams import check_mean_loss, seed_everything, set_learning_rate

# The four seams. Changing one of them is the whole edit: see "Make it yours" in README.md.


def create_datasets(args: Config) -> tuple[Split | None, Split]:
    """The training and validation data, each with the class names. --evaluate needs the second."""
    return load_dataset(args.dataset, args.data_dir, training=not args.evaluate)


def create_model(args: Config, num_classes: int) -> nn.Module:
    """Any module from images (N, 3, 32, 32), scaled from -1 to 1, to logits (N, num_classes)."""
    return build_model(args.widths, num_classes)


def create_optimizer(model: nn.Module, args: Config) -> Optimizer:
    """Any optimizer. Each group follows the schedule, and peaks at its own learning rate."""
    return MuonSGD(parameter_groups(model, args))


def compute_loss(logits: Tensor, labels: Tensor, args: Config) -> Tensor:
    """The batch's mean."""
    return F.cross_entropy(logits, labels, label_smoothing=args.smoothing)


def parse_args(argv: Sequence[str] | None = None) -> Config:
    parser = build_parser(__doc__)
    add_device_flags(parser)
    flag = flag_group(parser, "GPU")
    flag("--no-cuda-graphs", bool, False, "run each step eagerly; do not replay a CUDA graph")
    for word in sys.argv[1:] if argv is None else argv:
        if word.partition("=")[0] == "--device-iterations":
            parser.error("--device-iterations is for IPUs: use train_ipu.py")
    return parse_with_recipe(parser, argv)


def make_step(
    model: nn.Module, optimizer: Optimizer, scaler: Any, args: Config, device: torch.device
) -> Callable[..., tuple[Tensor, ...]]:
    """The function that takes one optimizer step, and returns the logits and the loss's sum."""
    forward: Any = replicate(model, device) if args.num_replicas > 1 else model
    if args.compile:
        forward = torch.compile(forward, dynamic=False)

    def step(images: Tensor, labels: Tensor, rate: Tensor | float) -> tuple[Tensor, Tensor]:
        with autocast(device, args.precision):
            logits = forward(images).float()
        loss_sum = compute_loss(logits, labels, args) * len(labels)
        optimizer.zero_grad()
        # Averaged over the replicas, this is the global batch's mean, even if their shards differ.
        scaler.scale(loss_sum * args.num_replicas / args.global_batch_size).backward()
        set_learning_rate(optimizer, rate)
        scaler.step(optimizer)
        scaler.update()
        return logits.detach(), loss_sum.detach()

    return GraphedStep(step, optimizer) if uses_graphs(args, device) else step


def uses_graphs(args: Config, device: torch.device) -> bool:
    if args.no_cuda_graphs or device.type != "cuda" or args.num_replicas > 1:
        return False
    return args.precision != "fp16"  # its scaler asks the GPU whether to skip a step


def train(run: Run, model: nn.Module, device: torch.device) -> tuple[Scores | None, float]:
    """Take the run's remaining steps. Return the last validation's scores and images a second."""
    args, data = run.args, run.train.to(device)
    check_mean_loss(compute_loss, args, len(data.classes), device)
    optimizer = create_optimizer(model, args)
    run.adopt_optimizer(optimizer, model)
    scaler = torch.amp.GradScaler(device.type, enabled=args.precision == "fp16")
    scaler.load_state_dict(run.checkpoint.get("scaler") or scaler.state_dict())
    take_step = make_step(model, optimizer, scaler, args, device)
    any_replica = make_vote(args, device)

    scores, throughput = None, Throughput(device)
    with Sigterm() as sigterm:
        for epoch, steps in run.epochs():
            batches = EpochBatches(data, args, epoch)
            meter = ScoreMeter(device, run.sums_before(steps.start))
            model.train()
            throughput.start()
            for step in run.progress(epoch, steps, meter):
                seed_everything(args.seed, step, run.instance)  # for dropout
                indices = batches.share(step % run.steps_per_epoch, run.instance, args.num_replicas)
                images, labels = batches.load(indices, small=step < run.small_steps)
                rate = learning_rate(args, step, run.total_steps)
                logits, loss_sum = take_step(images, labels, rate)
                meter.add(logits, labels, loss_sum)
                throughput.step(args.global_batch_size)
                if any_replica(sigterm.received):
                    break
            throughput.stop()

            done, meter = step + 1, meter.total()
            sync_buffers(model, args)
            scores = run.validate_and_save(
                lambda: validate(run, model, device),
                model,
                optimizer.state_dict(),
                done,
                meter,
                scaler=scaler.state_dict(),
            )
            run.log_epoch(done, rate, throughput.lap(), meter.scores(), scores)
            if any_replica(sigterm.received):  # this also waits until all have saved
                run.stop(done)
    return scores, throughput.overall()


def validate(run: Run, model: nn.Module, device: torch.device, tta: bool = False) -> Scores:
    args, test = run.args, run.test.to(device)
    shard = (run.instance, args.num_replicas)
    meter = score_share(model, test, args.precision, *shard, tta, only_if_unsure=args.hurry)
    return meter.total().scores()


# Data parallelism: each replica is a process with the whole model and a shard of each batch.


def replicate(model: nn.Module, device: torch.device) -> DistributedDataParallel:
    """Wrap the model so that backward averages the replicas' gradients."""
    replicated = DistributedDataParallel(model)
    # DDP regroups the gradients after its first pass, which changes the order of their sums.
    # Throwing that pass away makes a resumed run round exactly as an uninterrupted one.
    replicated.eval()(torch.zeros(1, 3, 32, 32, device=device)).sum().backward()
    return replicated.train()


def sync_buffers(model: nn.Module, args: Config) -> None:
    """Each replica's BatchNorm statistics come from its own images. Score and save rank 0's."""
    if args.num_replicas > 1:
        for buffer in model.buffers():
            dist.broadcast(buffer, src=0)


def make_vote(args: Config, device: torch.device) -> Callable[[bool], bool]:
    """A function that tells whether any replica says yes. Signals reach them at different times."""
    if args.num_replicas == 1:
        return bool
    # Over gloo, a vote does not wait for the GPU.
    group: Any = dist.new_group(backend="gloo") if device.type == "cuda" else None

    def any_replica(vote: bool) -> bool:
        tally = torch.tensor(int(vote))
        dist.all_reduce(tally, group=group)
        return bool(tally)

    return any_replica


def broadcast(value: Any) -> Any:
    box = [value]
    dist.broadcast_object_list(box, src=0)
    return box[0]


@contextmanager
def connected(run: Run, device: torch.device, rendezvous: str) -> Iterator[None]:
    """Join the other replicas, and agree with them on the checkpoint and the precision."""
    args, rank = run.args, run.instance
    tune(device)
    if args.num_replicas == 1:
        args.precision = choose_precision(args.precision, device)
        yield
        return
    backend = "nccl" if device.type == "cuda" else "gloo"
    with naming_lost_peers(rank):
        dist.init_process_group(backend, rendezvous, rank=rank, world_size=args.num_replicas)
        run.share(broadcast)
        choices = [""] * args.num_replicas
        dist.all_gather_object(choices, choose_precision(args.precision, device))
        args.precision = agreed_precision(choices)
        yield
    dist.destroy_process_group()  # not after an error: NCCL would wait for peers that wait for us


@safe_printing()
def replica(rank: int, args: Config, rendezvous: str = "env://") -> dict[str, Any]:
    """One process's part of the job, from start to end."""
    with short_errors(OSError, FloatingPointError):
        device = choose_device(args.device, int(os.environ.get("LOCAL_RANK", rank)))
        run = Run(args, rank, create_datasets, create_model)
        with run, connected(run, device, rendezvous):
            run.announce(device.type, args.num_replicas)
            if args.dataloader_workers is not None:
                run.say("note: --dataloader-workers matters only on IPUs")
            model = run.model().to(device)
            scores, speed = (None, 0.0) if args.evaluate else train(run, model, device)
            if scores is None:
                scores = validate(run, model, device)
            scores_tta = validate(run, model, device, tta=True) if run.wants_tta() else None
            return run.finish(scores, speed, scores_tta)


def spawn(args: Config) -> dict[str, Any]:
    """Start the replicas on this machine, after checking once what each would complain of."""
    with safe_printing(), Run(args, 0, create_datasets, create_model) as run:
        args.output = run.folder
    del run  # frees this process's copy of the data
    threads = max(1, torch.get_num_threads() // args.num_replicas)
    with tempfile.TemporaryDirectory() as folder, short_errors(), Sigterm() as sigterm:
        common = (args, Path(folder, "store").as_uri(), threads)
        replicas = mp.spawn(spawned, common, args.num_replicas, join=False, daemon=True)
        try:
            while not replicas.join(timeout=0.1):
                if sigterm.received:
                    sigterm.received = False
                    with suppress(ProcessLookupError):  # the replicas vote, so tell one
                        os.kill(replicas.pids()[0], signal.SIGTERM)
        except mp.ProcessExitedException as ended:  # the other replicas have been stopped too
            if ended.exit_code == -signal.SIGTERM:  # outside the loop, with nothing to save
                sys.exit(SIGTERM_STATUS)
            if ended.exit_code < 0:
                raise UsageError(f"lost a replica: {ended}") from ended
            sys.exit(ended.exit_code)
    return {**read_result(args.output), "run_folder": str(args.output)}


def spawned(rank: int, args: Config, rendezvous: str, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # on Ctrl-C, end quietly: the parent reports it
    torch.set_num_threads(threads)  # the replicas split the cores
    replica(rank, args, rendezvous)


def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    """Train or evaluate. Return what result.json holds, with the run folder as `run_folder`."""
    args = parse_args(argv)
    if "LOCAL_RANK" in os.environ:  # under torchrun, the launcher decides
        args.num_replicas = int(os.environ["WORLD_SIZE"])
        return replica(int(os.environ["RANK"]), args)
    with short_errors():
        gpus = torch.cuda.device_count() if choose_device(args.device).type == "cuda" else 0
        args.num_replicas = args.num_replicas or min(gpus, 4) or 1
        choose_device(args.device, args.num_replicas - 1)  # the last replica needs one too
    return replica(0, args) if args.num_replicas == 1 else spawn(args)


if __name__ == "__main__":
    main()
