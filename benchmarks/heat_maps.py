"""Measure whether a heat map finds a small synthetic mark that alone decides an image's class.

  python -m benchmarks.heat_maps PHOTOS WORK [--image-size 112] [--one-colour]

Each photograph is resized to a short side of 224 px, and gets one of four marks (a disc, square,
triangle or cross) at a random place in its centre crop. The mark is 24, 36 or 48 px wide, and it is
the image's class. A ResNet-18 and a DINOv2 linear probe train on 960 such images. Then the peak of
the heat map is located in each of 180 held-out images, even if the model's answer is wrong:

- On: the peak is inside the mark's bounding box.
- On or beside: the peak is at most half the mark's width away from that box.
- Of two: another class's mark is added, and the peak of the true class's map must be on or beside
  its own mark. This checks that the map depends on the class.
"""

from __future__ import annotations

import argparse
import json
import math
import random
from itertools import chain
from pathlib import Path
from statistics import mean

import numpy as np
from PIL import Image, ImageDraw, ImageOps

import vision_recipes
from vision_recipes.images import find_images, load_image

from .runner import ROOT, machine, row, run, table

Box = tuple[int, int, int, int]  # left, top, right, bottom
COUNTS = {"train": 960, "val": 180}
SHORT_SIDE = 224
SHAPES = [(224, 224), (298, 224), (224, 298), (398, 224)]  # of the photographs
WIDTHS = (24, 36, 48)  # of the marks, in pixels
COLOURS = {"disc": "red", "square": "lime", "triangle": "blue", "cross": "yellow"}
MODELS = {
    "ResNet-18": ["imagenet_elastic", "--weights", "timm/resnet18.a1_in1k", "--epochs", "3"],
    "DINOv2-S probe": ["dino_linear"],
}


def draw_mark(image: Image.Image, name: str, box: Box, one_colour: bool) -> None:
    colour = "magenta" if one_colour else COLOURS[name]
    left, top, right, bottom = box
    draw, middle = ImageDraw.Draw(image), (left + right) / 2
    if name == "disc":
        draw.ellipse(box, colour)
    elif name == "square":
        draw.rectangle(box, colour)
    elif name == "triangle":
        draw.polygon([(left, bottom), (right, bottom), (middle, top)], colour)
    else:
        draw.line([(left, top), (right, bottom)], colour, (right - left) // 4)
        draw.line([(left, bottom), (right, top)], colour, (right - left) // 4)


def draw_box(size: tuple[int, int], width: int, draws: random.Random) -> Box:
    """A random box inside the centre crop, which is all that the models see."""
    reach = int(0.875 * SHORT_SIDE / 2)
    left, top = (side // 2 + draws.randint(-reach, reach - width) for side in size)
    return left, top, left + width, top + width


def write_marked(photos: Path, data: Path, one_colour: bool) -> dict[str, Box]:
    """Write the marked images, and return the box of each held-out image's mark."""
    draws, boxes = random.Random(0), {}
    for split, count in COUNTS.items():
        # Each training photograph is used with all four marks, so only the mark gives the class.
        uses = len(COLOURS) if split == "train" else 1
        chosen = draws.sample(find_images(photos / split, print), count // uses)
        sources = [source for source in chosen for _ in range(uses)]
        for number, source in enumerate(sources):
            name = list(COLOURS)[number % len(COLOURS)]
            image = ImageOps.fit(load_image(photos / split / source), draws.choice(SHAPES))
            box = draw_box(image.size, WIDTHS[number % len(WIDTHS)], draws)
            draw_mark(image, name, box, one_colour)
            (data / split / name).mkdir(parents=True, exist_ok=True)
            image.save(data / split / name / f"{number}.jpg", quality=95)
            if split == "val":
                boxes[f"{split}/{name}/{number}.jpg"] = box
    return boxes


def distance(heat: np.ndarray, box: Box) -> float:
    """From the peak to the box, in pixels."""
    y, x = divmod(int(heat.argmax()), heat.shape[1])
    left, top, right, bottom = box
    return math.hypot(max(left - x, 0, x - right), max(top - y, 0, y - bottom))


def with_second_mark(path: Path, box: Box, one_colour: bool) -> Image.Image:
    """The image with another class's mark too, well clear of its own."""
    image, draws, width = load_image(path), random.Random(path.name), box[2] - box[0]
    other = box
    while max(abs(other[0] - box[0]), abs(other[1] - box[1])) < 1.5 * width:
        other = draw_box(image.size, width, draws)
    name = draws.choice([each for each in COLOURS if each != path.parent.name])
    draw_mark(image, name, other, one_colour)
    return image


def score(title: str, folder: Path, data: Path, boxes: dict[str, Box], one_colour: bool) -> None:
    model = vision_recipes.load(folder, device="cpu")
    outcomes: dict[int, list[tuple[bool, ...]]] = {width: [] for width in WIDTHS}
    for name, box in boxes.items():
        path, label, width = data / name, Path(name).parent.name, box[2] - box[0]
        answer = model.predict(path)[0].classes[0]
        alone = distance(model.heat_map(path, answer), box)
        of_two = distance(model.heat_map(with_second_mark(path, box, one_colour), label), box)
        outcome = answer == label, alone == 0, alone <= width / 2, of_two <= width / 2
        outcomes[width].append(outcome)
    for size, found in [*outcomes.items(), ("all", list(chain(*outcomes.values())))]:
        row(title, size, len(found), *(f"{100 * mean(each):.0f}" for each in zip(*found)))


def train(flags: list[str], data: Path, folder: Path, image_size: int) -> None:
    if not (folder / "result.json").exists():
        places = ["--data", data, "--output", folder]
        run(ROOT / flags[0] / "train.py", *flags[1:], *places, "--image-size", image_size)


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("photos", type=Path, help="a folder of photographs, with train/ and val/")
    parser.add_argument("work", type=Path, help="keeps the marked images and runs for reuse")
    parser.add_argument("--image-size", type=int, default=112, help="the models' input size in px")
    parser.add_argument(
        "--one-colour",
        action="store_true",
        help="make all marks magenta, so that only their shapes differ",
    )
    args = parser.parse_args()

    data = args.work / f"{args.photos.name}-{'shapes' if args.one_colour else 'colours'}"
    listing = data.with_name(f"{data.name}.json")
    if not listing.exists():
        listing.write_text(json.dumps(write_marked(args.photos, data, args.one_colour)))
    folders = {}
    for title, flags in MODELS.items():
        folders[title] = data.with_name(f"{data.name}-{flags[0]}-{args.image_size}")
        train(flags, data, folders[title], args.image_size)
    print(machine())
    table("Model", "Mark (px)", "Images", "Top-1 (%)", "On (%)", "On or beside (%)", "Of two (%)")
    for title, folder in folders.items():
        score(title, folder, data, json.loads(listing.read_text()), args.one_colour)


if __name__ == "__main__":
    main()
