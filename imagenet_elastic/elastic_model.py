"""Build any torchvision classifier, and start it from weights that somebody else trained."""

from __future__ import annotations

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import models

from elastic_checkpoint import read_tensors

AUXILIARY = ("aux1.", "aux2.", "AuxLogits.")  # the side heads of GoogLeNet and Inception


def build_model(arch: str, outputs: int, image_size: int, transform_input: bool) -> nn.Module:
    known = models.list_models(module=models)
    if arch not in known:
        nearest = ", ".join(difflib.get_close_matches(arch, known, cutoff=0))
        raise ValueError(
            f"--arch {arch} is not a torchvision classifier; the nearest are {nearest}"
        )
    options: dict[str, Any] = {}
    if arch in ("googlenet", "inception_v3"):
        options = {"aux_logits": False, "init_weights": True, "transform_input": transform_input}
    elif arch.startswith("vit_"):
        options = {"image_size": image_size}
    elif arch.startswith("maxvit_"):
        options = {"input_size": (image_size, image_size)}
    try:
        model = models.get_model(arch, num_classes=outputs, **options)
        with torch.no_grad():
            model.eval()(torch.zeros(1, 3, image_size, image_size))
    except (AssertionError, RuntimeError, ValueError) as error:
        raise ValueError(f"--arch {arch} does not work at --image-size {image_size}") from error
    return model.to(memory_format=torch.channels_last)


def restore_model(state: dict[str, Any]) -> nn.Module:
    model = build_model(**state["model"])
    load_strictly(model, state["state_dict"], "the checkpoint")
    return model


def load_strictly(model: nn.Module, weights: dict[str, Tensor], source: str) -> None:
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        first = str(error).splitlines()[1].strip()[:120]
        raise ValueError(f"{source} does not fit --arch and --image-size: {first}") from error


def start_from(
    name: str, spec: dict[str, Any], classes: list[str], say: Callable[[str], None]
) -> nn.Module:
    """A model with the named weights, and a new head unless theirs is for the same classes."""
    found = _fetch(name, spec["arch"])
    spec["transform_input"] = found.get("model", {}).get("transform_input", False)
    model = build_model(**spec)
    weights = {key.removeprefix("module."): value for key, value in found["state_dict"].items()}
    weights = {key: value for key, value in weights.items() if not key.startswith(AUXILIARY)}

    head = [key for key, m in model.named_modules() if isinstance(m, (nn.Linear, nn.Conv2d))][-1]
    outputs = len(weights.get(f"{head}.weight", []))
    if outputs != len(classes) or (found.get("classes") or classes) != classes:
        say(f"note: the head of {name} is for {outputs} other classes, so a new one replaces it")
        weights.update(model.get_submodule(head).state_dict(prefix=f"{head}."))
    load_strictly(model, weights, f"--weights {name}")
    return model


def _fetch(name: str, arch: str) -> dict[str, Any]:
    """The weights under "state_dict", with whatever else is known of them."""
    path = Path(name).expanduser()
    if not path.exists():
        if path.suffix in (".pt", ".pth", ".tar", ".bin", ".safetensors") or name.count("/") > 1:
            raise FileNotFoundError(f"--weights: there is no file at {path}")
        if "/" not in name:
            return _from_torchvision(name, arch)
        path = _from_hugging_face(name)
    content = read_tensors(path / "model.safetensors" if path.is_dir() else path)
    if isinstance(content.get("state_dict"), dict):
        return content
    return {"state_dict": content["model"] if isinstance(content.get("model"), dict) else content}


def _from_torchvision(name: str, arch: str) -> dict[str, Any]:
    build_model(arch, 2, 224, False)  # names a wrong --arch
    choices = models.get_model_weights(arch).__members__
    short = name.rpartition(".")[2]  # ResNet18_Weights.DEFAULT works too
    if short not in choices:
        raise ValueError(f"--weights {name} is no file, and {arch} has only {', '.join(choices)}")
    try:
        source = models.get_model(arch, weights=choices[short])
    except OSError as error:
        raise OSError(
            f"save {choices[short].url} and pass its path as --weights ({error})"
        ) from error
    # GoogLeNet's and Inception's published weights expect their input scaled another way.
    spec = {"transform_input": getattr(source, "transform_input", False)}
    return {"state_dict": source.state_dict(), "model": spec}


def _from_hugging_face(repository: str) -> Path:
    from huggingface_hub import hf_hub_download  # a slow import that most runs do without

    try:
        return Path(hf_hub_download(repository, "model.safetensors"))
    except Exception as error:  # the client raises its own errors and its HTTP library's
        raise OSError(
            f"--weights {repository} is no file, and Hugging Face gave no model.safetensors "
            f"for it ({type(error).__name__})"
        ) from error
