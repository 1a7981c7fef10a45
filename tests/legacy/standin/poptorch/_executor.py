"""The mock's compiled model. It keeps its own weights, modes and optimizer settings."""

import copy
import json
import os
import re
import weakref
from pathlib import Path

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from .optim import _OnDevice

MISSING_OPERATORS = {"scaled_dot_product_attention", "item", "tolist", "numpy", "nonzero"}
POOLS = re.compile(r"(max|avg)_pool\dd")
CASTS_ITS_WEIGHTS = re.compile(r"conv\dd|(batch|group|layer)_norm")
marked_losses = []
attached = weakref.WeakSet()


class Error(Exception):
    pass


class PoptorchBuffer(torch.Tensor):
    """The real trainingModel gives every buffer such a class, which then gets into pickles."""


def identity_loss(x, reduction):
    marked_losses.append({"sum": x.sum, "mean": x.mean, "none": x.clone}[reduction]())
    return marked_losses[-1]


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if hasattr(layer_to_call, "begins_stage"):
        raise Error("this module already begins a block")
    layer_to_call.begins_stage = ipu_id
    return layer_to_call


class OnlyIpuOperators(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        if name in MISSING_OPERATORS or kwargs.get("label_smoothing"):
            raise Error(f"an IPU cannot run this {name}")
        if POOLS.match(name) and not (args[2] if len(args) > 2 else kwargs.get("stride")):
            raise Error(f"{name} needs its stride, from whose length PopTorch infers the rank")
        if name == "linear" and args[0].dtype != args[1].dtype:
            raise Error(
                f"mat1 and mat2 must have the same dtype, not {args[0].dtype} and {args[1].dtype}"
            )
        if CASTS_ITS_WEIGHTS.fullmatch(name):
            dtype = args[0].dtype
            args, kwargs = tree_map(
                lambda each: each.to(dtype) if torch.is_tensor(each) else each, (args, kwargs)
            )
        return function(*args, **kwargs)


class PoplarExecutor:
    def __init__(self, model, options, optimizer):
        self._model, self._options, self._optimizer = model, options, optimizer
        self._micro_batches, self._executable = options._freeze(), None
        self._top_mode = model.training  # the real wrapper holds a shallow copy
        if optimizer:
            self.setOptimizer(optimizer)
            for buffer in model.buffers():
                buffer.__class__ = PoptorchBuffer

    def setOptimizer(self, optimizer):
        if not isinstance(optimizer, _OnDevice):
            raise Error("this optimizer does not exist on the device")
        groups = [
            dict(group, loss_scaling=optimizer.loss_scaling) for group in optimizer.param_groups
        ]
        for old, new in zip(self._groups if self._executable else [], groups):
            for name in {"momentum", "weight_decay", "loss_scaling"} - optimizer.variables:
                if old.get(name) != new.get(name):
                    raise Error(f"{name} was compiled in as a constant")
        self._groups = groups

    def compile(self, *inputs):
        options, (tensors, structure) = self._options, tree_flatten(inputs)
        signature = structure, [(tensor.shape, tensor.dtype) for tensor in tensors]
        if self._executable:
            if signature != self._executable:
                raise Error(f"the model was compiled for {self._executable[1]}, not {signature[1]}")
            return
        if any(len(tensor) % self._micro_batches for tensor in tensors):
            raise Error(f"the batch is not a multiple of {self._micro_batches} micro-batches")
        if not all(tensor.is_contiguous() for tensor in tensors):
            raise Error("inputs must be contiguous")
        stages = 1 + sum(hasattr(layer, "begins_stage") for layer in self._model.modules())
        if self._optimizer and options.Training.gradient_accumulation < 2 * stages - 1:
            raise Error(f"{stages} stages need an accumulation of {2 * stages - 1}")
        if not self._optimizer and options.device_iterations < stages:
            raise Error(f"{stages} stages need as many device iterations")
        if bin(stages * options.replication_factor).count("1") > 1 and not options.rounds_ipus:
            raise Error("the number of IPUs must be a power of two")
        if options.replication_factor > 1 and os.environ.get("POPTORCH_IPU_MODEL") == "1":
            raise Error("the IPU Model has no replication")
        if any(each.dtype == torch.float16 for each in [*tensors, *self._host().values()]):
            self._trace_types(inputs)
        self._executable = signature
        self._modes = {layer: layer.training for layer in self._model.modules()}
        self._modes[self._model] = self._top_mode
        for layer in self._modes:
            if hasattr(layer, "_device"):  # tracing moves the model, and Lightning remembers
                layer._device = torch.device("ipu:0")
        self.copyWeightsToDevice()
        if options.cache:
            Path(options.cache).mkdir(parents=True, exist_ok=True)
            Path(options.cache, "training" if self._optimizer else "inference").touch()
        if not options.offline:
            self.attachToDevice()

    def _trace_types(self, inputs):
        """Run one micro-batch in its real types. Old CPU kernels lack float16, so without data."""
        weights = {name: each.to("meta") for name, each in self._host().items()}
        inputs = tree_map(lambda each: each.chunk(self._micro_batches)[0].to("meta"), inputs)
        with torch.no_grad(), OnlyIpuOperators():
            torch.func.functional_call(self._model, weights, tuple(inputs))

    def isCompiled(self):
        return self._executable is not None

    def isAttachedToDevice(self):
        if not self.isCompiled():
            raise Error("the model is not compiled yet")
        return self in attached

    def attachToDevice(self):
        if self.isAttachedToDevice() or attached:
            raise Error("the IPUs are taken; detach first")
        attached.add(self)
        self.copyWeightsToDevice()

    def detachFromDevice(self):
        if not self.isAttachedToDevice():
            raise Error("the model is not attached")
        attached.discard(self)

    def destroy(self):
        attached.discard(self)

    def _host(self):
        return {**dict(self._model.named_parameters()), **dict(self._model.named_buffers())}

    def copyWeightsToDevice(self):
        self._weights = {
            name: (each.detach().float() if each.is_floating_point() else each)
            .clone()
            .as_subclass(torch.Tensor)
            .requires_grad_(each.requires_grad)
            for name, each in self._host().items()
        }

    @torch.no_grad()
    def copyWeightsToHost(self):
        for name, each in self._host().items():
            each.copy_(self._weights[name])

    def __call__(self, *inputs):
        options = self._options
        self.compile(*inputs)
        if options.offline:
            raise Error("an offline target can only compile")
        if not self.isAttachedToDevice():
            self.attachToDevice()
        tensors, structure = tree_flatten(inputs)
        parts = zip(*(tensor.chunk(self._micro_batches) for tensor in tensors))
        micro_batches = (tree_unflatten(list(part), structure) for part in parts)
        outputs = []
        for _ in range(options.device_iterations):
            for index in range(self._micro_batches // options.device_iterations):
                outputs.append(self._pass(next(micro_batches), index % options.replication_factor))
            if self._optimizer:
                self._update()
        if self._optimizer:
            self.copyWeightsToHost()  # the real one waits until the host reads them
            self._record(tensors[0])
        if (options.output_mode or ("Final" if self._optimizer else "All")) == "Final":
            outputs = outputs[-options.replication_factor :]
        columns = zip(*(tree_flatten(output)[0] for output in outputs))
        joined = [
            torch.cat([torch.atleast_1d(each.detach()) for each in column]) for column in columns
        ]
        return tree_unflatten(joined, tree_flatten(outputs[0])[1])

    def _pass(self, inputs, replica):
        weights = self._weights
        if replica > 0:  # each replica has its own statistics, and the host sees the first one's
            weights = {n: w if w.requires_grad else copy.deepcopy(w) for n, w in weights.items()}
        inputs = tree_map(lambda each: each.float() if each.is_floating_point() else each, inputs)
        host_modes = {layer: layer.training for layer in self._modes}
        marked_losses.clear()
        self._set_modes(self._modes)
        with torch.set_grad_enabled(bool(self._optimizer)), OnlyIpuOperators():
            output = torch.func.functional_call(self._model, weights, tuple(inputs))
        self._set_modes(host_modes)
        if self._optimizer:
            (loss,) = marked_losses
            with torch.enable_grad():
                (loss * self._options.device_iterations / self._micro_batches).backward()
        return output

    @staticmethod
    def _set_modes(modes):
        for layer, mode in modes.items():
            layer.training = mode

    def _update(self):
        names = {parameter: name for name, parameter in self._model.named_parameters()}
        weights = [self._weights[names[p]] for group in self._groups for p in group["params"]]
        if self._options.Distributed.numProcesses > 1:  # IPUs would do this over their own links
            import horovod.torch as hvd

            averages = hvd.allreduce(torch.cat([weight.grad.flatten() for weight in weights]))
            for weight, average in zip(weights, averages.split([w.numel() for w in weights])):
                weight.grad = average.view(weight.shape)
        self._optimizer.device_step(self._groups, weights)
        for weight in self._weights.values():
            weight.grad = None

    def _record(self, images):
        """Tell the test what the device was given in this call."""
        if "STANDIN_LOG" in os.environ and self._options.Distributed.processId == 0:
            seen = {
                name: self._groups[-1].get(name)
                for name in ("lr", "loss_scaling", "velocity_scaling")
            }
            seen.update(input=str(images.dtype), weights=str(next(self._model.parameters()).dtype))
            seen["stochastic_rounding"] = self._options.Precision.stochastic_rounding
            with Path(os.environ["STANDIN_LOG"]).open("a") as log:
                print(json.dumps(seen), file=log)
