"""The host processes that poprun starts for train_ipu.py, and their PopTorch options."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from common.meters import ScoreMeter

from cifar_flags import Config

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

EXECUTABLES = Path("~/.cache/vision-recipes/cifar_resnet")
NO_SDK = (
    "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
    "Enable the SDK and install requirements-ipu.txt, or use train.py on a CPU or a GPU."
)


class Instances:
    """The IPUs average their gradients themselves; Horovod only carries what is on the hosts."""

    def __init__(self, args: Config) -> None:
        if poptorch is None:
            raise ImportError(NO_SDK)
        if not (poptorch.ipuHardwareIsAvailable() or os.environ.get("POPTORCH_IPU_MODEL") == "1"):
            raise ValueError(
                "no IPU is here; for the SDK's simulator, set POPTORCH_IPU_MODEL=1 and "
                "pass --num-replicas 1"
            )
        self.args, self.launched = args, popdist.isPopdistEnvSet()
        self.index, self.count, self.hvd = 0, 1, None
        if self.launched:  # the launcher decides
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
            args.num_replicas = popdist.getNumTotalReplicas()
        if args.num_replicas > 1 and os.environ.get("POPTORCH_IPU_MODEL") == "1":
            raise ValueError("the SDK's simulator has no replication; pass --num-replicas 1")
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def options(self) -> Any:
        args = self.args
        if self.launched:
            options = popdist.poptorch.Options()  # comes with its replicas set
        else:
            options = poptorch.Options().replicationFactor(args.num_replicas).autoRoundNumIPUs(True)
        options.deviceIterations(args.device_iterations).randomSeed(args.seed)
        options.enableExecutableCaching(str(EXECUTABLES.expanduser()))  # compile once, not in each
        if args.precision == "fp16":  # round-to-nearest would drop the small updates
            options.Precision.enableStochasticRounding(True)
        return options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch

    def broadcast(self, value: Any) -> Any:
        return self.hvd.broadcast_object(value) if self.hvd else value

    def any(self, vote: bool) -> bool:
        return any(self.hvd.allgather_object(vote)) if self.hvd else vote

    def total(self, meter: ScoreMeter) -> ScoreMeter:
        if self.hvd:
            meter.sums = self.hvd.allreduce(meter.sums, op=self.hvd.Sum)
        return meter
