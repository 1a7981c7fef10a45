"""Read weights from files as people save them. No code in a file is ever run."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from plumbing import DamagedFileError, UsageError, read_tensors

HUB_FILES = ("model.safetensors", "pytorch_model.bin")  # each has a config.json beside it
# Where training scripts put the state dict. If a file has several, the first counts.
STATE_DICT_KEYS = ("state_dict", "model", "model_state_dict", "model_state", "net", "weights")
# What they save beside it: their flags, with paths among them, and NumPy's scores and arrays.
BYSTANDERS = (
    "argparse.Namespace",
    "pathlib.PosixPath",
    "pathlib.WindowsPath",
    "pathlib._local.PosixPath",
    "pathlib._local.WindowsPath",
    "numpy.dtype",
    "numpy.ndarray",
    "numpy.core.multiarray._reconstruct",
    "numpy._core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
)


class Ignored:
    """Takes a bystander's place when a file is read, so that none of its code is called."""

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, _: object) -> None:
        pass


def download(repository: str) -> Path:
    """The repository's weights in Hugging Face's cache, with its config.json beside them."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import errors, hf_hub_download  # slow, and most runs do without

    # File by file, since some mirrors serve a repository's files but not their list.
    for file in ("config.json", *HUB_FILES):
        try:
            path = Path(hf_hub_download(repository, file))
        except errors.EntryNotFoundError:
            continue
        except errors.GatedRepoError as error:
            advice = "accept its terms on Hugging Face, then run `hf auth login`"
            raise OSError(f"{repository} is gated: {advice}") from error
        except Exception:  # the client raises its own errors and its HTTP library's
            break
        if file in HUB_FILES:
            return path
    raise OSError(f"{repository} is no file, and Hugging Face is offline or has no such weights")


def read_file(path: Path) -> dict[str, Any]:
    """The dict in a safetensors file or in one of torch.save, if the file is whole."""
    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        with torch.serialization.safe_globals([(Ignored, name) for name in BYSTANDERS]):
            return read_tensors(path)
    except safetensors.SafetensorError as error:
        raise DamagedFileError(f"{path} is cut short, damaged or not a checkpoint") from error
    except DamagedFileError as error:
        refused = re.search(r"GLOBAL ([\w.]+)|(TorchScript)", str(error.__cause__))
        if not refused:
            raise
        raise UsageError(
            f"{path} holds a pickled whole model or other object ({refused[1] or refused[2]}), "
            "and opening that could run code.\n"
            "Where you trust the file, load it, and save only model.state_dict()."
        ) from error


def find_state_dict(content: Mapping[str, Any], path: Path) -> dict[str, Tensor]:
    """The weights in a file's content: under a usual key, under the only one, or at the top."""
    for key in STATE_DICT_KEYS:
        inner = content.get(key)
        if isinstance(inner, Mapping) and any(map(_is_state_dict, [inner, *inner.values()])):
            return find_state_dict(inner, path)
    nested = [key for key, value in content.items() if _is_state_dict(value)]
    if len(nested) > 1:
        raise UsageError(f"{path} holds several state dicts ({', '.join(nested)}); save one alone")
    if nested:
        return find_state_dict(content[nested[0]], path)
    tensors = {str(key): value for key, value in content.items() if isinstance(value, Tensor)}
    if not tensors:
        raise UsageError(f"{path} holds no state dict, but {', '.join(map(str, content))[:200]}")
    return tensors


def _is_state_dict(value: object) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        return False
    return any(isinstance(each, Tensor) and each.ndim > 1 for each in value.values())
