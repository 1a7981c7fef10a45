"""The host processes that poprun starts for train_ipu.py, and their PopTorch options."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from common.meters import ScoreMeter

from resnet_flags import Config

try:
    import popdist
    import popdist.poptorch
    import poptorch
except ImportError:  # --help needs no SDK
    poptorch = None

EXECUTABLES = Path("~/.cache/vision-recipes/lightning_resnet")
NO_SDK = (
    "train_ipu.py needs poptorch and popdist, which come with Graphcore's Poplar SDK.\n"
    "Enable the SDK and install requirements-ipu.txt, or use train.py on a CPU or a GPU."
)


class Instances:
    """The IPUs average their gradients themselves; Horovod only carries what is on the hosts."""

    def __init__(self, args: Config) -> None:
        if poptorch is None:
            raise ImportError(NO_SDK)
        if not pl.__version__.startswith("1.9"):
            raise ImportError(f"Lightning is {pl.__version__}; install requirements-ipu.txt")
        if not poptorch.ipuHardwareIsAvailable():
            raise ValueError("no IPU is here, and IPUStrategy cannot use the simulator")
        self.args, self.launched = args, popdist.isPopdistEnvSet()
        self.index, self.count, self.hvd = 0, 1, None
        if self.launched:  # the launcher decides
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
            args.replicas = popdist.getNumTotalReplicas()
        if args.replicas > 1 and os.environ.get("POPTORCH_IPU_MODEL") == "1":
            raise ValueError("POPTORCH_IPU_MODEL=1 has no replication; pass --replicas 1")
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def options(self, training: bool) -> Any:
        args, stages = self.args, len(self.args.pipeline_splits) + 1
        if self.launched:
            options = popdist.poptorch.Options(ipus_per_replica=stages)  # has its replicas set
        else:
            options = poptorch.Options().replicationFactor(args.replicas).autoRoundNumIPUs(True)
        # Inference does not accumulate, so it is device iterations that must fill its pipeline.
        options.deviceIterations(
            args.device_iterations if training else max(args.device_iterations, stages)
        )
        options.Training.gradientAccumulation(args.gradient_accumulation if training else 1)
        options.randomSeed(args.seed)
        options.enableExecutableCaching(str(EXECUTABLES.expanduser()))  # one instance compiles
        if training and args.precision == "16.16":  # round-to-nearest would drop small updates
            options.Precision.enableStochasticRounding(True)
        return options.outputMode(poptorch.OutputMode.All)  # the default keeps one micro-batch

    def gather(self, value: Any) -> list[Any]:
        # Horovod's own name is the value's type, and ranks whose names differ wait for ever.
        return self.hvd.allgather_object(value, name="gather") if self.hvd else [value]

    def total(self, meter: ScoreMeter) -> ScoreMeter:
        if self.hvd:
            meter.sums = self.hvd.allreduce(meter.sums, op=self.hvd.Sum)
        return meter
