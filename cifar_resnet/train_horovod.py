"""train.py's job under Horovod, with the same seams, recipes, flags and run folder.

  horovodrun -np 2 python train_horovod.py --recipe quick

DistributedDataParallel wraps the model; Horovod wraps the optimizer. The launcher sets the number
of replicas.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for the siblings, and for common/

import torch
from torch import Tensor, nn

import harness
import horovod_ranks as peers
import plumbing
import start
from data import Data
from flags import Config, with_replicas
from horovod_ranks import hvd
from plumbing import UsageError
from train import Trainer, compute_loss, create_datasets, create_model, create_optimizer


class HorovodTrainer(Trainer):
    def set_up(self) -> None:
        args, model, state = self.args, self.model, self.state
        peers.sync_weights(model)
        # Each gradient is averaged over the ranks as soon as backward has made it.
        optimizer = create_optimizer(model, args)
        self.optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())
        harness.adopt_optimizer(self.optimizer, model, args.learning_rate, state.optimizer)
        scaler: Any = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler  # < 2.3
        self.scaler = scaler(enabled=args.precision == "fp16")
        self.scaler.load_state_dict(state.scaler or self.scaler.state_dict())
        self.graphs = False

    def step(self, images: Tensor, labels: Tensor) -> None:
        self.optimizer.zero_grad()
        with plumbing.autocast(self.device, self.args.precision):
            logits = self.ddp_model(images)  # here it is the model itself, or its compiled form
        loss = compute_loss(logits.float(), labels, self.args)
        loss_sum = loss * len(labels)
        self.scaler.scale(loss_sum * self.world_size / self.args.global_batch_size).backward()
        self.optimizer.synchronize()  # wait for the averages, so that all ranks clip alike
        self.scaler.unscale_(self.optimizer)
        if self.args.clip_grad:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.args.clip_grad)
        with self.optimizer.skip_synchronize():
            self.scaler.step(self.optimizer)
        self.scaler.update()
        self.meter.add(logits, labels, loss_sum)


def fit_to_machine(model: Any, args: Config, data: Data) -> Config:
    args = start.fit_to_machine(model, args, data)
    model.to(memory_format=torch.contiguous_format)  # Horovod sends only contiguous tensors
    if len(set(peers.gather(args.precision))) > 1:
        return replace(args, precision="fp32")
    if args.precision == "fp16" and args.device != "cuda":
        raise UsageError("under Horovod, --precision fp16 needs a GPU")
    return args


def train(typed: dict[str, Any], device: torch.device) -> dict[str, Any]:
    with start.opened(typed, create_datasets, device, peers) as (args, data, saved):
        if result := start.result_if_finished(args, data, saved, peers):
            return result
        model = start.first_model(create_model, args, data, saved)
        state = start.first_state(args, data, saved)
        args = fit_to_machine(model, args, data)
        start.announce(args, data, state, peers)
        with start.open_log(args, data, state, peers) as log:
            return HorovodTrainer(args, model, data, state, log, peers).run()


@plumbing.short_errors()
@plumbing.safe_printing()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    typed = plumbing.typed_flags(Config, __doc__, argv)
    if typed.get("cuda_graphs") or "device_iterations" in typed:
        raise UsageError("train_horovod.py takes neither --cuda-graphs nor --device-iterations")
    peers.join()
    device = plumbing.choose_device(typed.get("device", "auto"), hvd.local_rank())
    torch.set_num_threads(max(1, torch.get_num_threads() // hvd.local_size()))
    with peers.printing_once():
        return train(with_replicas(typed, hvd.size()), device)


if __name__ == "__main__":
    main()
