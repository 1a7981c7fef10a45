"""train.py's job on Graphcore IPUs. Not run on IPU hardware: it is tested against a mock.

  python train_ipu.py --num-replicas 4
  poprun --num-instances 2 --num-replicas 4 python train_ipu.py

One call of the compiled model does forward, backward and update, on all replicas and for several
steps. Its shapes are fixed and it has no Muon, so the recipes run at 32 px throughout, with SGD.
There are 4 replicas by default. A rank is one of poprun's instances: a process on the host, which
feeds its own replicas. The IPUs average their gradients themselves.
"""

from __future__ import annotations

import math
import os
import signal
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from common.accuracy import Predictions, Scorecard

import harness
import horovod_ranks
import plumbing
import ranks
import start
from checkpoint import IPU_OPTIMIZER
from data import EpochPlan, normalise
from flags import Config, with_replicas
from optimizer import MuonSGD, parameter_groups
from plumbing import UsageError
from train import (
    Trainer,
    augment,
    compute_loss,
    create_datasets,
    create_model,
    create_optimizer,
    learning_rate,
)
from tta import six_views

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

EXECUTABLES = Path("~/.cache/vision-recipes/cifar_resnet")
NOT_ON_IPUS = ("device", "compile", "cuda_graphs", "clip_grad")


class WithLoss(nn.Module):
    """An IPU backpropagates from a loss that is computed inside `forward`."""

    def __init__(self, model: nn.Module, args: Config) -> None:
        super().__init__()
        self.model, self.args = model, args

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Any:
        logits = self.model(images).float()
        if labels is None:
            return logits
        with SmoothingSpeltOut():
            loss = compute_loss(logits, labels.long(), self.args)
        return logits, poptorch.identity_loss(loss, reduction="mean")


class SmoothingSpeltOut(TorchFunctionMode):
    """PopTorch's cross-entropy has no label smoothing, so add that to the plain one."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        usual = kwargs.get("reduction") == "mean" and kwargs.get("weight") is None
        if func is not F.cross_entropy or not usual:
            return func(*args, **kwargs)
        logits, labels = args
        smoothing, logs = kwargs["label_smoothing"], F.log_softmax(logits, dim=1)
        own = logs.gather(1, labels.unsqueeze(1))
        return -(1 - smoothing) * own.mean() - smoothing * logs.mean()


class IpuTrainer(Trainer):
    def __init__(self, *parts: Any) -> None:
        super().__init__(*parts)
        self.module = WithLoss(self.model, self.args)
        if self.world_size > 1:
            self.peers.sync_weights(self.module)
        if self.args.precision == "fp16":
            self.module.half()
        self.replica_batch = max(1, self.args.global_batch_size // self.args.num_replicas)
        with harness.evaluating(self.module):
            self.inference = poptorch.inferenceModel(self.module, ipu_options(self.args))

    def set_up(self) -> None:
        args = self.args
        if not isinstance(create_optimizer(self.model, args), MuonSGD):
            raise UsageError("an IPU cannot use create_optimizer: edit the one in train_ipu.py")
        if args.global_batch_size % args.num_replicas:
            raise UsageError(f"{args.num_replicas} replicas need equal shards; give --batch-size")
        # What the constructor is not given is compiled in as a constant.
        self.optimizer = poptorch.optim.SGD(
            parameter_groups(self.model, args),
            lr=args.learning_rate,
            momentum=args.momentum,
            weight_decay=0.0,
            nesterov=args.recipe != "original" and args.momentum > 0,
            loss_scaling=128.0 if args.precision == "fp16" else 1.0,
            use_combined_accum=True,
        )
        if self.state.optimizer:
            self.load_optimizer(dict(self.state.optimizer))
        self.options = ipu_options(args)
        self.training = poptorch.trainingModel(self.module, self.options, self.optimizer)

    def load_optimizer(self, saved: dict[str, Any]) -> None:
        def settings(groups: list[dict[str, Any]]) -> list[tuple[float, ...]]:
            return [(each["ratio"], each["momentum"], each["weight_decay"]) for each in groups]

        if saved.pop("class") != IPU_OPTIMIZER:
            raise UsageError("cannot resume: momentum does not move onto an IPU")
        if settings(saved["param_groups"]) != settings(self.optimizer.param_groups):
            raise UsageError("cannot resume: the optimizer's settings have changed; undo the edit")
        self.optimizer.load_state_dict(saved)

    def train_epoch(self, epoch: int, steps: range) -> None:
        if not steps:
            return
        args, calls = self.args, iter(self.loader(epoch, steps))
        for step in self.with_progress(epoch, steps):
            if step % args.device_iterations:
                continue  # the call before took this step too
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate(args, step, self.total_steps) * group["ratio"]
            self.training.setOptimizer(self.optimizer)  # or the IPUs keep the old learning rate
            images, labels = next(calls)
            logits, losses = self.training(images, labels)
            self.meter.add(logits, labels, losses.mean() * len(labels))
            self.count_steps(args.device_iterations)

    def loader(self, epoch: int, steps: range) -> Any:
        plan = EpochPlan(self.data, self.args, epoch)
        shards = [plan.shard(step, self.rank, self.world_size) for step in steps]
        return poptorch.DataLoader(
            self.options,
            torch.cat(shards).tolist(),
            batch_size=self.replica_batch,
            num_workers=self.args.dataloader_workers,
            persistent_workers=False,
            auto_distributed_partitioning=False,  # the shards above are the partition
            collate_fn=partial(load_batch, plan, self.args, epoch),
            worker_init_fn=outlast_sigterm,
        )

    def agree_on_state(self) -> None:
        if not self.training.isCompiled():  # a resume with only a validation left to do
            return
        self.training.copyWeightsToHost()
        super().agree_on_state()
        if self.world_size > 1:
            self.training.copyWeightsToDevice()  # with rank 0's BatchNorm statistics
        self.training.detachFromDevice()  # validation needs the same IPUs

    def note_tensors(self) -> None:
        # PopTorch gives buffers a class of its own, which a safe load would refuse.
        weights = self.model.state_dict().items()
        self.state.state_dict = {key: value.as_subclass(Tensor) for key, value in weights}
        self.state.optimizer = {"class": IPU_OPTIMIZER, **self.optimizer.state_dict()}

    def validate(self, tta: bool = False) -> Scorecard:
        """Score every image once. Calls are padded to the fixed shape, and cut back."""
        args, test = self.args, self.data.test
        predictions = Predictions(self.data.classes, self.device)
        rows = self.replica_batch * args.num_replicas // self.world_size * args.device_iterations
        with harness.evaluating(self.module):
            # Every rank makes the same number of calls, if need be on padding alone.
            for shared in torch.arange(len(test.labels)).split(rows * self.world_size):
                indices = shared[self.rank * rows :][:rows]
                images = torch.zeros(rows, 3, 32, 32)
                images[: len(indices)] = normalise(test.images[indices])
                views = six_views(images) if tta else [images]
                logits = [self.inference(to_input(view, args)).clone() for view in views]
                mean = torch.stack(logits).mean(0)
                predictions.add(indices, mean[: len(indices)], test.labels[indices])
        self.inference.detachFromDevice()  # training needs the same IPUs
        return predictions.scorecard(self.peers.gather)


def to_input(images: Tensor, args: Config) -> Tensor:
    return (images.half() if args.precision == "fp16" else images).contiguous()


def load_batch(
    plan: EpochPlan, args: Config, epoch: int, indices: list[int]
) -> tuple[Tensor, Tensor]:
    plumbing.seed_everything(args.seed, epoch, indices[0])  # in case `augment` draws numbers
    batch = plan.batch(torch.tensor(indices))
    return to_input(augment(batch, args), args), batch.labels


def outlast_sigterm(_worker: int) -> None:
    """Launchers signal the loader's workers too, but the step must end before the save."""
    signal.signal(signal.SIGTERM, lambda *_: signal.alarm(30))


def ipu_options(args: Config) -> Any:
    if popdist.isPopdistEnvSet():
        options = popdist.poptorch.Options()  # comes with its replicas set
    else:
        options = poptorch.Options().replicationFactor(args.num_replicas).autoRoundNumIPUs(True)
    options.deviceIterations(args.device_iterations).randomSeed(args.seed)
    options.enableExecutableCaching(str(EXECUTABLES.expanduser()))  # compile once, not in each
    if args.precision == "fp16":  # round-to-nearest would drop the small updates
        options.Precision.enableStochasticRounding(True)
    return options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch


def join(replicas: int) -> tuple[Any, int]:
    """Join poprun's other instances, if any. Return how to talk to them, and the replica count."""
    if poptorch is None:
        raise ModuleNotFoundError(
            "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
            "Enable the SDK and install requirements-ipu.txt, or use train.py on a CPU or a GPU."
        )
    peers: Any = ranks
    if popdist.isPopdistEnvSet():  # the launcher decides
        popdist.init()
        replicas = popdist.getNumTotalReplicas()
        if popdist.getNumInstances() > 1:
            horovod_ranks.join()
            peers = horovod_ranks
    simulated = os.environ.get("POPTORCH_IPU_MODEL") == "1"
    if simulated and replicas > 1:
        raise UsageError("the SDK's simulator has no replication; pass --num-replicas 1")
    if not simulated and not poptorch.ipuHardwareIsAvailable():
        raise UsageError(
            "no IPU is here; for the SDK's simulator, set POPTORCH_IPU_MODEL=1 and "
            "pass --num-replicas 1"
        )
    return peers, replicas


def fit_to_machine(args: Config) -> Config:
    precision = "fp16" if args.precision == "fp16" else "fp32"
    args = replace(args, device="ipu", precision=precision, small_share=0.0)
    if args.max_steps:  # a run can stop only between two calls
        calls = math.ceil(args.max_steps / args.device_iterations)
        args = replace(args, max_steps=calls * args.device_iterations)
    return args


def train(typed: dict[str, Any], peers: Any) -> dict[str, Any]:
    with start.opened(typed, create_datasets, torch.device("cpu"), peers) as (args, data, saved):
        if result := start.result_if_finished(args, data, saved, peers):
            return result
        model = start.first_model(create_model, args, data, saved)
        state = start.first_state(args, data, saved)
        args = fit_to_machine(args)
        start.announce(args, data, state, peers)
        with start.open_log(args, data, state, peers) as log:
            return IpuTrainer(args, model, data, state, log, peers).run()


def parse_args(argv: Sequence[str] | None = None) -> dict[str, Any]:
    typed = plumbing.typed_flags(Config, __doc__, argv)
    for name in NOT_ON_IPUS:
        if typed.get(name):
            raise UsageError(f"train_ipu.py does not take --{name.replace('_', '-')}")
    if typed.get("precision") == "bf16":
        raise UsageError("an IPU has no bf16; use --precision fp16")
    if typed.setdefault("optimizer", "sgd") != "sgd":
        raise UsageError("an IPU has no Muon; use --optimizer sgd")
    return typed


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    typed = parse_args(argv)
    peers, replicas = join(typed.get("num_replicas", 4))
    with peers.printing_once():
        return train(with_replicas(typed, replicas), peers)


if __name__ == "__main__":
    main()
