"""Find the files behind --pretrained_weights: on the disk, or on Hugging Face."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

INDEX_SUFFIX = ".index.json"  # such a file lists the shards of a large model
FILE_NAMES = ("model.safetensors", "pytorch_model.bin")
WEIGHT_FILES = [name + ending for name in FILE_NAMES for ending in ("", INDEX_SUFFIX)]
SUFFIXES = (".pth", ".pt", ".tar", ".bin", ".ckpt", ".safetensors")


class OfflineError(OSError):
    """A file is not in Hugging Face's cache, and Hugging Face does not answer."""


def locate(name: str) -> Path:
    """The weights' file or index, for a file, a model folder or a Hugging Face name."""
    path = Path(name).expanduser()
    for candidate in (path, *map(path.joinpath, WEIGHT_FILES)):
        if candidate.is_file():
            return candidate
    if path.is_dir():
        raise FileNotFoundError(f"--pretrained_weights: {path} holds no {' or '.join(FILE_NAMES)}")
    if path.suffix in SUFFIXES or not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
        raise FileNotFoundError(f"--pretrained_weights: there is no file at {path}")

    file = _fetch(name, WEIGHT_FILES)
    if file is None:
        raise FileNotFoundError(f"{name} on Hugging Face holds no {' or '.join(FILE_NAMES)}")
    if file.name.endswith(INDEX_SUFFIX):
        for shard in _shard_names(file):
            _fetch(name, [shard], revision=file.parent.name)
    return file


def shard_files(file: Path) -> list[Path]:
    """The files that hold the tensors: those that an index lists, or else `file` itself."""
    if not file.name.endswith(INDEX_SUFFIX):
        return [file]
    shards = [file.with_name(name) for name in _shard_names(file)]
    for shard in shards:
        if not shard.is_file():
            raise FileNotFoundError(f"{file} lists the shard {shard.name}, which is missing")
    return shards


def read_beside(name: str, file: Path, json_name: str) -> dict[str, Any]:
    """A JSON file that comes with the weights that `locate(name)` found. Empty if there is none."""
    if file.name not in WEIGHT_FILES:  # a lone file, whose neighbours may be anybody's
        return {}
    if not Path(name).expanduser().exists():
        _fetch(name, [json_name], revision=file.parent.name)
    path = file.with_name(json_name)
    return _read_json(path) if path.is_file() else {}


def _shard_names(index: Path) -> list[str]:
    places = _read_json(index).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or any(Path(name).name != name for name in names):
        raise ValueError(f"{index} is damaged: its weight_map must name files in its own folder")
    return names


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _fetch(repository: str, choices: list[str], revision: str | None = None) -> Path | None:
    """The first of these files that the repository has. One in the cache needs no network."""
    import huggingface_hub as hub  # a slow import that local files do without
    from huggingface_hub import errors

    unknown = []
    for name in choices:
        cached = hub.try_to_load_from_cache(repository, name, revision=revision)
        if isinstance(cached, str):
            return Path(cached)
        if cached is None:  # otherwise the cache remembers that there is no such file
            unknown.append(name)

    opening = f"--pretrained_weights {repository} is no file here, and"
    for name in unknown:
        try:
            return Path(hub.hf_hub_download(repository, name, revision=revision))
        except errors.GatedRepoError as error:
            advice = "accept its terms there, then run `hf auth login`"
            raise OSError(f"{opening} is gated on Hugging Face: {advice}") from error
        except errors.RepositoryNotFoundError as error:
            advice = "check the spelling, or run `hf auth login` if it is private"
            raise OSError(f"{opening} was not found on Hugging Face: {advice}") from error
        except errors.LocalEntryNotFoundError as error:
            cause = error.__cause__  # the client raises this one for whatever went wrong
            if isinstance(cause, (errors.HfHubHTTPError, errors.FileMetadataError)):
                raise OSError(f"{opening} its download failed: {_first_line(cause)}") from error
            raise OfflineError(
                f"{opening} Hugging Face cannot be reached for its {name}: this machine is "
                "offline, or HF_HUB_OFFLINE is set"
            ) from error
        except errors.EntryNotFoundError:
            continue
        except Exception as error:  # the client also raises its HTTP library's errors
            raise OSError(f"{opening} its download failed: {_first_line(error)}") from error
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
