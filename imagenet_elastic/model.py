"""Build the model that --arch names, and choose its optimizer's groups and its precision.

timm is imported where it is needed: that takes seconds, and torchvision's models do without it.
"""

from __future__ import annotations

import difflib
from argparse import Namespace
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import SGD
from torchvision import models

from common.meters import gather

from flags import UsageError

TORCHVISION = models.list_models(module=models)
RESCALE_INPUT = ("googlenet", "inception_v3")  # these have the option `transform_input`


def build_arch(args: Namespace, num_classes: int) -> nn.Module:
    """The model that --arch names, with random weights and no download."""
    try:
        if args.timm_options is None:
            model = torchvision_model(args.arch, num_classes, args.image_size, args.transform_input)
        else:
            model = timm_model(args.arch, num_classes, args.image_size, args.timm_options)
    except AssertionError as error:  # as a ViT's, whose patches must fit into the image
        raise UsageError(f"--arch {args.arch} does not take this --image-size: {error}") from error
    if len(args.mean) != 3:  # it has one value for each channel of an image
        stem = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
        stem.in_channels = len(args.mean)
        stem.weight = nn.Parameter(for_channels(stem.weight.detach(), stem.in_channels))
    if takes_channels_last(args):
        model.to(memory_format=torch.channels_last)
    vars(model)["arch"] = args.arch
    return model


def for_channels(weight: Tensor, channels: int) -> Tensor:
    """A first convolution's weight (out, 3, H, W), converted so that it keeps what it has learnt.

    Grey is the same in red, green and blue, so their weights add up. Extra channels start at zero.
    """
    if channels == 1:
        return weight.sum(1, keepdim=True)
    return F.pad(weight, (0, 0, 0, 0, 0, channels - 3))  # width, height, and then channels


def takes_channels_last(args: Namespace) -> bool:
    """That layout is faster, but PyTorch gets some of its gradients wrong.

    On MPS those are BatchNorm's. On CUDA before 2.14 they are padded average pooling's, which
    Inception has, and so may any model of timm.
    """
    may_pool_padded = args.arch == "inception_v3" or args.timm_options is not None
    if args.device == "cuda" and may_pool_padded:
        return torch.__version__ >= "2.14"
    return args.device != "mps"


def name_of(model: nn.Module) -> str:
    """The --arch of a model, or for a model of your own, the name of its class."""
    return getattr(model, "arch", type(model).__name__)


def torchvision_model(arch: str, outputs: int, size: int, rescales: bool = False) -> nn.Module:
    options: dict[str, Any] = {}
    if arch in RESCALE_INPUT:
        options = {"aux_logits": False, "init_weights": True, "transform_input": rescales}
    elif arch.startswith("vit_"):
        options = {"image_size": size}
    elif arch.startswith("maxvit_"):
        options = {"input_size": (size, size)}
    if arch not in TORCHVISION:
        raise no_such_arch(arch, TORCHVISION)
    return models.get_model(arch, num_classes=outputs, **options)


def timm_model(arch: str, outputs: int, size: int, options: dict[str, Any]) -> nn.Module:
    import timm

    options = {**options, "num_classes": outputs}
    if timm_config(arch)["fixed_input_size"] or "img_size" in options:
        options["img_size"] = (size, size)
    # The options come from a file, which must not make timm open or download another.
    options.update(pretrained=False, checkpoint_path=None)
    return timm.create_model(arch.removeprefix("timm/"), **options)


def timm_config(arch: str) -> dict[str, Any]:
    """What timm's own registry says of an architecture's input."""
    import timm

    name = arch.removeprefix("timm/")
    if not timm.is_model(name):
        raise no_such_arch(name, timm.list_models() + TORCHVISION)
    try:
        return (timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()).to_dict()
    except RuntimeError as error:  # the tag, as in resnet18.a1_in1k, is unknown
        raise UsageError(f"--arch {arch}: {error}") from error


def no_such_arch(arch: str, known: list[str]) -> UsageError:
    nearest = ", ".join(difflib.get_close_matches(arch, set(known), cutoff=0))
    return UsageError(f"--arch {arch} is not a known classifier; the nearest are {nearest}")


def head_layers(model: nn.Module) -> dict[str, nn.Module]:
    """The layers that give the logits: the ones that timm names, or else the last."""
    layers = {n: m for n, m in model.named_modules() if isinstance(m, nn.Linear | nn.Conv2d)}
    named = getattr(model, "pretrained_cfg", {}).get("classifier") or ()
    named = [named] if isinstance(named, str) else named  # a distilled model has two
    names = [name for name in named if name in layers] or list(layers)[-1:]
    return {name: layers[name] for name in names}


def batch_norms(model: nn.Module) -> list[nn.Module]:
    return [m for m in model.modules() if isinstance(m, nn.BatchNorm1d | nn.BatchNorm2d)]


def parameter_groups(model: nn.Module, args: Namespace) -> list[dict[str, Any]]:
    """One group for each pair of a peak learning rate and a weight decay.

    The head takes --head-lr-factor. AdamW's strong decay spares biases, norms and embeddings.
    """
    in_head = {weight for layer in head_layers(model).values() for weight in layer.parameters()}
    spared: set[str] = getattr(model, "no_weight_decay", set)()  # a timm model's embeddings
    groups = defaultdict(list)
    for name, weight in model.named_parameters():
        lr = args.lr * args.head_lr_factor if weight in in_head else args.lr
        is_matrix = weight.ndim > 1 and name not in spared
        decay = args.weight_decay if is_matrix or args.optimizer == "sgd" else 0.0
        groups[lr, decay].append(weight)
    return [
        {"params": weights, "lr": lr, "weight_decay": decay}
        for (lr, decay), weights in groups.items()
    ]


def sgd(groups: list[dict[str, Any]], momentum: float, fused: bool) -> SGD:
    """SGD with its momentum already set to zero.

    Fused SGD would create that in its first step. It leaves it as stray memory if fp16 skips that
    step, and it fails if a frozen weight joins later.
    """
    optimizer = SGD(groups, momentum=momentum, fused=fused)
    for group in optimizer.param_groups if momentum else []:
        for weight in group["params"]:
            optimizer.state[weight]["momentum_buffer"] = torch.zeros_like(weight)
    return optimizer


def choose_precision(model: nn.Module, args: Namespace) -> str:
    """Train in half precision where it pays. All ranks call this together."""
    precision = args.precision
    if precision == "auto" and args.device == "cuda":
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        # cuDNN takes BatchNorm in fp16, but not in bf16.
        precision = "bf16" if has_bf16 and not batch_norms(model) else "fp16"
    elif precision == "auto":
        cpu: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()  # in recent PyTorch
        has_bf16 = args.device == "cpu" and any(map(cpu.get, ["avx512_bf16", "amx_bf16"]))
        # Depthwise convolutions do too little arithmetic to repay a CPU for the casts.
        convolutions = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d)]
        is_depthwise = any(layer.groups == layer.in_channels > 1 for layer in convolutions)
        precision = "bf16" if has_bf16 and not is_depthwise else "fp32"
    # fp16's gradients are scaled up, and must not be averaged with another rank's plain ones.
    return precision if set(gather(precision)) == {precision} else "fp32"


@contextmanager
def evaluating(*modules: nn.Module) -> Iterator[None]:
    """Use eval mode in this block. Then restore each layer's mode, so frozen ones stay frozen."""
    modes = [(layer, layer.training) for module in modules for layer in module.modules()]
    for module in modules:
        module.eval()
    try:
        yield
    finally:
        for layer, training in modes:  # parents come first
            layer.train(training)
