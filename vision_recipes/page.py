"""Helpers for the commands' HTML pages. A page embeds its images and loads nothing else."""

from __future__ import annotations

import base64
import io
from pathlib import Path
from typing import Any

import jinja2

from .images import load_small
from .text import printable

THUMBNAIL = 224  # pixels on the long side


def data_uri(kind: str, content: io.BytesIO) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content.getvalue()).decode()}"


def thumbnail(path: Path) -> str:
    """The image as the examples decode it, before any crop. ValueError if it is unreadable."""
    image, content = load_small(path, THUMBNAIL), io.BytesIO()
    image.thumbnail((THUMBNAIL, THUMBNAIL))
    image.info.clear()  # a file's comments and colour profile stay out of the page
    kind = "png" if max(image.size) <= 64 else "jpeg"  # enlarged JPEG artefacts would show
    image.save(content, kind, quality=85)
    return data_uri(kind, content)


def render(template: str, **values: Any) -> bytes:
    # Every value is escaped on its way into the page, so that a file name cannot inject HTML.
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["commas"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    return environment.get_template(template).render(values).encode()
