"""Which files `quantize` may replace, and how it writes them."""

from __future__ import annotations

import os
from pathlib import Path

from vision_recipes.output import atomic_write, matches_checksum

from .graphs import quantized_metadata


def check_output(output: Path, description: str) -> None:
    """Only an unedited output of `quantize` may be replaced, and its unedited JSON file."""
    if output.suffix != ".onnx" or output.is_dir():
        raise ValueError(f"{output} must be a file whose name ends in .onnx")
    json_path, replaceable = output.with_suffix(".json"), {description}
    if json_path.name.lower() == "result.json":
        raise ValueError(f"{json_path} is reserved for a run's results; choose another name")
    if output.exists():
        content = output.read_bytes()
        metadata = quantized_metadata(content)
        if not metadata or not matches_checksum(content):
            raise ValueError(
                f"{output} exists, and is not an unedited output of quantize; "
                "delete it, or choose another name"
            )
        if not output.with_suffix(".safetensors").exists():  # it would share the JSON file
            replaceable.add(metadata["description"])
    if json_path.exists() and json_path.read_text("utf-8-sig", "replace") not in replaceable:
        raise ValueError(
            f"{json_path} exists, and does not describe this model; choose another name"
        )


def save(output: Path, content: bytes, description: str) -> None:
    check_output(output, description)  # again, since minutes may have passed
    output.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(output) as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())  # a full disk must show before the JSON file is replaced
        with atomic_write(output.with_suffix(".json")) as json_file:
            json_file.write(description.encode())
