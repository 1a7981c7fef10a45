"""A strict mock of PopTorch 3.4, written from its documentation. It really trains, on the CPU.

It has only the names that the documentation confirms, so any other is an AttributeError or a
TypeError. It checks the tensors' types when it compiles, but computes in float32 whatever they
are, and says nothing about an IPU's speed, memory or rounding.
"""

import enum
import os

import torch

from . import optim
from ._executor import BeginBlock, Error, PoplarExecutor, identity_loss

__all__ = ["BeginBlock", "Error", "identity_loss", "optim"]

OutputMode = enum.Enum("OutputMode", "All Final")
DataLoaderMode = enum.Enum("DataLoaderMode", "Sync Async")


def ipuHardwareIsAvailable(num_ipus=1):
    return os.environ.get("POPTORCH_IPU_MODEL") != "1"


class _Settings:
    frozen = False

    def __setattr__(self, name, value):
        if self.frozen:
            raise AttributeError("these options are frozen: a loader or a model has them")
        super().__setattr__(name, value)

    def _set(self, **values):
        for name, value in values.items():
            setattr(self, name, value)
        return self


class _Training(_Settings):
    gradient_accumulation = 1

    def gradientAccumulation(self, gradient_accumulation):
        return self._set(gradient_accumulation=gradient_accumulation)


class _Precision(_Settings):
    stochastic_rounding = False

    def enableStochasticRounding(self, enabled):
        return self._set(stochastic_rounding=enabled)


class _Distributed(_Settings):
    def __init__(self):
        find = os.environ.get  # horovodrun's MPI is Open MPI or MPICH
        self.processId = int(find("OMPI_COMM_WORLD_RANK", find("PMI_RANK", 0)))
        self.numProcesses = int(find("OMPI_COMM_WORLD_SIZE", find("PMI_SIZE", 1)))


class Options(_Settings):
    device_iterations = replication_factor = 1
    output_mode = cache = None
    rounds_ipus = offline = False

    def __init__(self):
        self.Training, self.Precision, self.Distributed = _Training(), _Precision(), _Distributed()

    def deviceIterations(self, device_iterations):
        return self._set(device_iterations=device_iterations)

    def replicationFactor(self, replication_factor):
        return self._set(replication_factor=replication_factor)

    def outputMode(self, output_mode):
        return self._set(output_mode=OutputMode(output_mode).name)

    def randomSeed(self, random_seed):
        torch.manual_seed(random_seed)
        return self._set(random_seed=random_seed)

    def autoRoundNumIPUs(self, auto_round_num_ipus=True):
        return self._set(rounds_ipus=auto_round_num_ipus)

    def enableExecutableCaching(self, path):
        return self._set(cache=str(path))

    def useOfflineIpuTarget(self, ipu_version=2):
        return self._set(offline=True)

    def toDict(self):
        return {"replication_factor": self.replication_factor}

    def _freeze(self):
        """Return the number of micro-batches in a call."""
        for settings in (self, self.Training, self.Precision):
            vars(settings)["frozen"] = True
        return (
            self.device_iterations * self.Training.gradient_accumulation * self.replication_factor
        )


class DataLoader(torch.utils.data.DataLoader):
    def __init__(
        self,
        options,
        dataset,
        batch_size=1,
        shuffle=None,
        num_workers=0,
        drop_last=True,
        persistent_workers=None,
        auto_distributed_partitioning=True,
        mode=DataLoaderMode.Sync,
        **kwargs,
    ):
        self.combinedBatchSize, self.mode = batch_size * options._freeze(), mode
        if auto_distributed_partitioning and options.Distributed.numProcesses > 1:
            raise NotImplementedError("the mock does not partition data")
        if mode == DataLoaderMode.Async and not drop_last:
            raise Error("an asynchronous loader needs drop_last")
        super().__init__(
            dataset,
            self.combinedBatchSize,
            shuffle,
            num_workers=num_workers,
            drop_last=drop_last,
            **kwargs,
        )

    def __iter__(self):
        for batch in super().__iter__():
            if self.mode == DataLoaderMode.Async and not all(map(torch.is_tensor, batch)):
                raise Error("an asynchronous loader carries only tensors")
            yield batch

    def terminate(self):
        self.mode = None


def trainingModel(model, options=None, optimizer=None):
    return PoplarExecutor(model, options or Options(), optimizer)


def inferenceModel(model, options=None):
    options = options or Options()
    if options.Training.gradient_accumulation != 1:
        raise Error("inference cannot accumulate gradients")
    return PoplarExecutor(model, options, None)
