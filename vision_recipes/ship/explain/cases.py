"""What the page shows of one image: the answer, its heat maps and the nearest training images."""

from __future__ import annotations

import io
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from matplotlib import colormaps
from PIL import Image

from vision_recipes.images import UnreadableImage, load_image
from vision_recipes.judge.report import find_image
from vision_recipes.page import THUMBNAIL, data_uri, thumbnail

from ..index import Neighbour
from ..model import Model, Prediction

SHOWN_CLASSES = 3


class Picture(NamedTuple):
    uri: str | None
    problem: str | None = None  # why there is no URI: "missing" or "unreadable"


@dataclass
class Case:
    path: Path
    label: str | None  # the true class, known only for a mistake from predictions.csv
    picture: Picture
    prediction: Prediction | None = None
    heat_maps: dict[str, str] = field(default_factory=dict)  # class name to data URI
    nearest: list[tuple[Neighbour, Picture]] = field(default_factory=list)


def build_case(model: Model, path: Path, label: str | None, data: Path | None) -> Case:
    """Collect what the page shows for one image. `data` is the data folder, if it has moved."""
    found = find_image(path, data) if label is not None else path
    if found is None:
        return Case(path, label, Picture(None, "missing"))
    try:
        image = load_image(found)
    except UnreadableImage:
        return Case(path, label, Picture(None, "unreadable"))

    prediction = model.predict(image, top=SHOWN_CLASSES)[0]
    case = Case(path, label, picture_of(found), prediction)
    for name in (prediction.classes[0], label):
        if name in model.classes and name not in case.heat_maps:
            case.heat_maps[name] = overlay(image, model.heat_map(image, name))
    for neighbour in prediction.nearest or []:
        case.nearest.append((neighbour, picture_of(find_image(Path(neighbour.path), data))))
    return case


def picture_of(path: Path | None) -> Picture:
    if path is None:
        return Picture(None, "missing")
    try:
        return Picture(thumbnail(path))
    except UnreadableImage:
        return Picture(None, "unreadable")


def overlay(image: Image.Image, heat: np.ndarray) -> str:
    """Draw the heat map over the image, which is made grey so that its colours do not confuse."""
    scale = THUMBNAIL / max(image.size)
    size = max(round(scale * image.width), 1), max(round(scale * image.height), 1)
    heat = np.asarray(Image.fromarray(heat).resize(size, Image.Resampling.BILINEAR))
    colours = Image.fromarray(colormaps["inferno"](heat, bytes=True)[:, :, :3])
    grey = image.convert("L").resize(size).convert("RGB")
    grey.info.clear()  # a file's comments and colour profile stay out of the page
    content = io.BytesIO()
    Image.blend(grey, colours, 0.65).save(content, "jpeg", quality=85)
    return data_uri("jpeg", content)
