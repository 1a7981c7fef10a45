"""The host processes that poprun starts for train_ipu.py, and their PopTorch options."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import Any

from torch import Tensor

from dino_flags import fill_in
from plumbing import UsageError

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

NO_SDK = (
    "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
    "Enable the SDK and install requirements-ipu.txt, or use train.py on a CPU or a GPU."
)


class Instances:
    """The IPUs average their gradients themselves; Horovod only carries what is on the hosts."""

    def __init__(self, args: Namespace) -> None:
        if poptorch is None:
            raise ImportError(NO_SDK)
        self.simulated = os.environ.get("POPTORCH_IPU_MODEL") == "1"
        if not (self.simulated or args.compile_only or poptorch.ipuHardwareIsAvailable()):
            raise UsageError(
                "no IPU is here; POPTORCH_IPU_MODEL=1 selects the SDK's simulator, for --replica 1"
            )
        fill_in(args)
        self.args, self.launched = args, popdist.isPopdistEnvSet()
        self.index, self.count, self.hvd = 0, 1, None
        if self.launched:  # the launcher decides
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
            args.replica = popdist.getNumTotalReplicas()
            args.given = sorted({*args.given, "replica"})
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def options(self, training: bool) -> Any:
        args = self.args
        if self.simulated and args.replica > 1:
            raise UsageError("the SDK's simulator has no replication; use --replica 1")
        if self.launched:
            options = popdist.poptorch.Options()  # comes with its replicas set
        else:
            options = poptorch.Options().replicationFactor(args.replica).autoRoundNumIPUs(True)
        options.deviceIterations(args.di).randomSeed(args.seed)
        options.Training.gradientAccumulation(args.ga if training else 1)
        options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch
        options.enableExecutableCaching(str(args.cache_dir.expanduser() / "executables"))
        if args.compile_only:
            options.useOfflineIpuTarget()
        return options

    def gather(self, value: Any) -> list[Any]:
        # Horovod's own name is the value's type, and ranks whose names differ wait for ever.
        return self.hvd.allgather_object(value, name="gather") if self.hvd else [value]

    def broadcast(self, value: Any) -> Any:
        return self.gather(value)[0]

    def total(self, sums: Tensor) -> Tensor:
        return self.hvd.allreduce(sums, op=self.hvd.Sum) if self.hvd else sums
