"""The host processes, or instances, that poprun starts for train_ipu.py, and their options."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import pytorch_lightning as pl

from flags import Config
from plumbing import UsageError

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

    def __init__(self, replicas: int) -> None:
        if poptorch is None:
            raise UsageError(NO_SDK)
        if not pl.__version__.startswith("1.9"):
            raise UsageError(f"Lightning is {pl.__version__}; install requirements-ipu.txt")
        if not poptorch.ipuHardwareIsAvailable():
            raise UsageError("no IPU is here, and IPUStrategy cannot use the simulator")
        self.replicas, self.launched = replicas, popdist.isPopdistEnvSet()
        self.index, self.count = 0, 1
        self.hvd: Any = None
        if self.launched:  # the launcher decides
            popdist.init()
            self.index, self.count = popdist.getInstanceIndex(), popdist.getNumInstances()
            self.replicas = popdist.getNumTotalReplicas()
        if self.count > 1:
            import horovod.torch as hvd

            hvd.init()
            self.hvd = hvd

    def options(self, args: Config, training: bool) -> Any:
        stages = len(args.pipeline_splits) + 1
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

    def share_weights(self, module: pl.LightningModule) -> None:
        """Give every instance the first one's weights and BatchNorm statistics."""
        if self.hvd:
            self.hvd.broadcast_parameters(module.state_dict(), root_rank=0)
