"""train.py's job under Horovod, with the same seams, recipes, flags and run folder.

  horovodrun -np 2 python train_horovod.py --recipe quick

DistributedDataParallel wraps the model, whereas Horovod wraps the optimizer. Horovod broadcasts the
weights and averages the gradients. Scores and checkpoints are still sent with torch.distributed, so
train.py's loop runs unchanged. Several machines must be able to reach each other by host name.
"""

from __future__ import annotations

import socket
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE), str(HERE.parent)]  # for this folder's files, and for common/

import torch
from torch.distributed import TCPStore

import flags
import replicas
from flags import UsageError
from train import Trainer, run

try:
    import horovod.torch as hvd
except ImportError:  # --help needs no Horovod
    hvd = None


class HorovodTrainer(Trainer):
    def replicate(self) -> Any:
        model = self.model
        if not all(weight.is_contiguous() for weight in model.parameters()):
            # Horovod cannot send channels-last weights, so put the input in that layout instead.
            model.to(memory_format=torch.contiguous_format)
            model.register_forward_pre_hook(
                lambda _, inputs: inputs[0].contiguous(memory_format=torch.channels_last)
            )
        hvd.broadcast_parameters(model.state_dict(), root_rank=0)
        # Each gradient is averaged over the ranks as soon as the backward pass has computed it.
        self.optimizer = hvd.DistributedOptimizer(self.optimizer, model.named_parameters())
        return model

    def update_weights(self) -> None:
        self.optimizer.synchronize()  # wait for the averages, so that all ranks clip alike
        with self.optimizer.skip_synchronize():
            super().update_weights()

    def create_scaler(self) -> Any:
        """Horovod needs an older PyTorch, which has no torch.GradScaler."""
        return torch.cuda.amp.GradScaler(enabled=self.precision == "fp16")


def create_store() -> TCPStore:
    """Rank 0 opens a free port for torch.distributed, and Horovod tells the others where."""
    host = "127.0.0.1" if hvd.local_size() == hvd.size() else socket.gethostname()
    if hvd.rank() == 0:
        store = TCPStore(host, 0, is_master=True, wait_for_workers=False)
        hvd.broadcast_object((host, store.port), name="store")
        return store
    return TCPStore(*hvd.broadcast_object(None, name="store"))


@flags.short_errors()
def main(argv: Sequence[str] | None = None) -> dict[str, Any]:
    argv = sys.argv[1:] if argv is None else argv
    args = flags.parse_preliminary(argv, __doc__)
    if hvd is None:
        raise UsageError(
            "train_horovod.py needs Horovod; see docs/horovod.md for how to install it"
        )
    if args.cuda_graphs:
        raise UsageError("train_horovod.py does not support --cuda-graphs; leave it out")
    if args.precision == "fp16" and args.device != "cuda":
        raise UsageError("under Horovod, --precision fp16 needs a GPU; use fp32 or bf16")
    hvd.init()
    torch.set_num_threads(max(1, torch.get_num_threads() // hvd.local_size()))
    replicas.set_up_device(args.device, hvd.local_rank())
    store = create_store()
    with replicas.process_group("cpu", store=store, rank=hvd.rank(), world_size=hvd.size()):
        return run(argv, HorovodTrainer)


if __name__ == "__main__":
    main()
