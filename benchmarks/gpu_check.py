"""Check the project on a GPU, with no download, and print a table for the README.

It runs the tests marked `gpu`, which include graphed steps against eager ones and, with two cards,
two ranks over NCCL. Then it measures each example's images a second on synthetic images.
"""

from __future__ import annotations

import argparse
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .runner import ROOT, example, machine, row, run, table


class Size(NamedTuple):
    images: int  # to train on
    pixels: int
    batch: int
    depth: int  # of the ResNets
    blocks: int  # of the ViT


SIZES = {"full": Size(1920, 224, 32, 50, 12), "tiny": Size(20, 28, 4, 18, 1)}
WRITE_VIT = """
import sys, timm, torch
vit = timm.create_model("vit_small_patch14_dinov2", depth=int(sys.argv[2]), img_size=224)
torch.save(vit.state_dict(), sys.argv[1])
"""


def write_data(folder: Path, size: Size) -> None:
    """Smooth noise, which takes about as long to decode as a photograph of its size."""
    draws = np.random.default_rng(0)
    for split, count in ("train", size.images), ("val", size.batch):
        for number in range(count):
            path = folder / "images" / split / f"class{number % 4}" / f"{number}.jpg"
            path.parent.mkdir(parents=True, exist_ok=True)
            image = Image.fromarray(draws.integers(256, size=(48, 64, 3), dtype=np.uint8))
            image.resize((size.pixels * 3 // 2, size.pixels * 8 // 7)).save(path)
    batches = folder / "cifar-10-batches-bin"
    batches.mkdir()
    for name in [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]:
        records = draws.integers(256, size=(4 * size.images, 3073), dtype=np.uint8)
        records[:, 0] %= 10
        records.tofile(batches / f"{name}.bin")
    run(ROOT / "caffe2_port" / "make_db.py", folder / "images" / "train", folder / "database")
    run("-c", WRITE_VIT, folder / "vit.pth", size.blocks)  # its weights are random


def jobs(folder: Path, size: Size) -> Iterator[tuple[str, str, list[object]]]:
    """Each example, what it trains, and its flags."""
    common: list[object] = ["--image-size", size.pixels, "--batch-size", size.batch, "--epochs", 1]
    images, resnet = ["--data", folder / "images", *common], f"resnet{size.depth}"
    recipe = "best" if size is SIZES["full"] else "quick"
    yield "cifar_resnet", f"`{recipe}`", ["--data-dir", folder, "--recipe", recipe, "--epochs", 2]
    yield "imagenet_elastic", resnet, [*images, "--arch", resnet, "--lr", 0.001]
    yield "lightning_resnet", resnet, [*images, "--model", resnet, "--lr", 0.001]
    vit = ["--weights", folder / "vit.pth", "--cache_dir", folder / "cache", "--n_last_blocks", 1]
    yield "dino_linear", "ViT-S/14, extracting", [*images, *vit, "--lr", 0.01]
    database = ["--data", folder / "database", "--num_layers", size.depth, "--lr", 1e-6]
    yield "caffe2_port", resnet, [*database, *common]


def speeds(device: str, size: Size) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write_data(Path(folder), size)
        table("Example", "Model", "Precision", "Images/s", "With `--cuda-graphs`")
        for name, model, flags in jobs(Path(folder), size):
            eager = example(device, name, *flags)
            speed = eager.get("extraction_images_per_second") or eager["images_per_second"]
            graphed = ""
            if device == "cuda" and (ROOT / name / "cuda_graph.py").exists():
                result = example(device, name, *flags, "--cuda-graphs")
                graphed = f"{result['images_per_second']:,.0f}"
            precision = re.findall(r"precision (\w+)", eager["printed"])[0]
            row(name, model, precision, f"{speed:,.0f}", graphed)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    flag = parser.add_argument
    flag(
        "--device",
        choices=["cuda", "mps", "cpu"],
        default="cuda",
        help="the device to check; with cpu, the tests are skipped",
    )
    flag(
        "--size",
        choices=SIZES,
        default="full",
        help="the size of the models and data; tiny only checks that the commands run",
    )
    args = parser.parse_args(argv)
    status = 0
    if args.device != "cpu":
        tests = [sys.executable, "-m", "pytest", "-q", "-m", "gpu", "-n", "4"]
        status = subprocess.run(tests, cwd=ROOT, check=False).returncode
    print(f"\n{machine(args.device)}")
    speeds(args.device, SIZES[args.size])
    if status:
        raise SystemExit("Some of the tests above failed.")


if __name__ == "__main__":
    main()
