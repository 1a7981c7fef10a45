"""From the typed flags to a Config, a model and a state: for a new run, a resume or an evaluation.

A Config is frozen. Where the model or the machine decides a value, a function here returns a copy.
`peers` is the module through which the job's processes talk: ranks.py, unless Horovod runs them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from common.locking import run_folder
from common.meters import Log, code_digest, say

import checkpoint
import harness
import plumbing
import ranks
from checkpoint import EXAMPLE, NAME, Checkpoint
from cifar_files import Split
from data import SMALL_SIZE, Data, normalise, shrink
from flags import RUNS, Config, resolve
from model import WhiteningStem
from plumbing import FIXED, KEPT, UsageError

HERE = Path(__file__).resolve().parent

# The Config and the data


@contextmanager
def opened(
    typed: dict[str, Any],
    create_datasets: Callable[[Config], tuple[Split | None, Split]],
    device: torch.device,
    peers: Any = ranks,
) -> Iterator[tuple[Config, Data, Checkpoint | None]]:
    """Hold the run folder. Give the Config, the data, and the checkpoint to start from, if any.

    Rank 0 reads the checkpoint and sends it to the others, so that they need no common disk.
    """
    resume, evaluate = typed.get("resume", False), typed.get("evaluate")
    if resume and evaluate:
        raise UsageError("--evaluate and --resume exclude each other")
    with ExitStack() as stack:
        folder, saved = Path(), None
        if peers.rank() == 0:
            claim = run_folder(typed.get("output"), RUNS, NAME.format("*"), resume, EXAMPLE)
            folder = stack.enter_context(claim)
            if resume or evaluate:
                saved = checkpoint.read(evaluate or folder / NAME.format(0))
        folder, saved = peers.broadcast((folder, saved))
        folder.mkdir(parents=True, exist_ok=True)
        args = config({**typed, "output": folder}, saved)
        data = Data(create_datasets(args), args, device)
        if len(set(peers.gather(data.digest))) > 1:
            raise UsageError("the ranks do not all have the same data in --data-dir")
        if saved:
            check_same_data(saved, data, resume)
        yield args, data, saved


def config(typed: dict[str, Any], saved: Checkpoint | None) -> Config:
    if saved and "evaluate" in typed:
        return resolve(typed, plumbing.inherited(Config, saved.settings))
    if saved:
        return Config(**plumbing.resumed(Config, saved.settings, typed))
    return resolve(typed, {})


def check_same_data(saved: Checkpoint, data: Data, resume: bool) -> None:
    if saved.classes != data.classes:
        raise UsageError("the checkpoint was trained on other classes than those in --data-dir")
    same = saved.train_count == len(data.train.labels) and saved.train_digest in (data.digest, None)
    if resume and not same:
        raise UsageError(
            "cannot resume: the training data in --data-dir has changed since the run began; "
            "restore it, or choose another --output for a new run"
        )


def result_if_finished(
    args: Config, data: Data, saved: Checkpoint | None, peers: Any = ranks
) -> dict[str, Any] | None:
    """The result of a resumed run that has no step left."""
    if not (saved and args.resume):
        return None
    total, digests = args.epochs * data.steps_per_epoch, (code_digest(HERE), data.val_digest)
    result = plumbing.finished_result(args.output, saved.step, total, args.max_steps, *digests)
    return peers.broadcast(result)


# The model


def first_model(
    create_model: Callable[[Config, int], nn.Module],
    args: Config,
    data: Data,
    saved: Checkpoint | None,
) -> nn.Module:
    """The model with the checkpoint's weights, or with new ones from the seed."""
    torch.manual_seed(args.seed)
    model = create_model(args, len(data.classes))
    if saved:
        problem = "the checkpoint's weights do not fit create_model's model"
        plumbing.load_weights(model, saved.state_dict, problem)
    for layer in model.modules():
        if isinstance(layer, WhiteningStem) and not saved:
            stride = len(data.train.images) // 2000 + 1  # 2,000 images are enough
            layer.fit(normalise(data.train.images[::stride].cpu()))
    return model


def fit_to_machine(model: nn.Module, args: Config, data: Data) -> Config:
    """Move the model to the device, and settle "auto" in the flags."""
    model.to(data.device)
    harness.choose_memory_format(model, data.sample, len(data.classes))
    if args.small_share and not args.evaluate and not _takes(model, shrink(data.sample)):
        say(f"note: create_model's model cannot take {SMALL_SIZE} px, so all steps use 32")
        args = replace(args, small_share=0.0)
    # Launching kernels bounds this network on a GPU. So bf16, which needs no loss scaling, is as
    # good as fp16, and cuDNN's autotuning is left off: it would outlast the whole of training.
    precision = plumbing.choose_precision(args.precision, data.device)
    return replace(args, device=data.device.type, precision=precision)


def _takes(model: nn.Module, images: Tensor) -> bool:
    try:
        with torch.no_grad(), harness.evaluating(model):
            model(images)
    except (AssertionError, RuntimeError, ValueError):
        return False
    return True


# The state and the log


def first_state(args: Config, data: Data, saved: Checkpoint | None) -> Checkpoint:
    """What the run's checkpoints will say. The Trainer adds the tensors, and moves the step on."""
    if saved and args.evaluate:
        return replace(saved, log={"code": saved.log.get("code", [])})
    settings = plumbing.values_of(args, FIXED, KEPT)
    if saved:
        return replace(saved, settings=settings, train_digest=data.digest)
    return Checkpoint(
        settings=settings,
        classes=data.classes,
        widths=list(args.widths),
        train_count=len(data.train.labels),
        train_digest=data.digest,
        state_dict={},
        optimizer={},
        step=0,
    )


def announce(args: Config, data: Data, state: Checkpoint, peers: Any = ranks) -> None:
    say(f"device {args.device}, precision {args.precision}, processes {peers.world_size()}")
    if args.evaluate:
        say(f"evaluating {args.evaluate} on {len(data.test.labels):,} images")
        return
    say(
        f"recipe {args.recipe}: epochs {args.epochs}, global batch {args.global_batch_size}, "
        f"learning rate {args.learning_rate:g}\n"
        f"{len(data.train.labels):,} training and {len(data.test.labels):,} validation images "
        f"in {len(data.classes)} classes"
    )
    if state.step:
        say(f"resuming {args.output} at step {state.step}")


def open_log(args: Config, data: Data, state: Checkpoint, peers: Any = ranks) -> Log:
    folder = args.output if peers.rank() == 0 else None
    return Log(EXAMPLE, folder, plumbing.values_of(args), code_digest(HERE), data.device, state.log)
