"""Write all of CIFAR-10 as an image folder, for the examples that read those.

python -m benchmarks.cifar_images DATA_DIR DEST
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path

from vision_recipes.data.sample import write_image_folder
from vision_recipes.examples import example_module


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir", type=Path, metavar="DATA_DIR", help="cifar_resnet's --data-dir")
    parser.add_argument("dest", type=Path, metavar="DEST", help="a new folder, for train/ and val/")
    args = parser.parse_args(argv)
    if args.dest.exists():
        parser.error(f"{args.dest} already exists; name another folder")
    load_dataset = example_module("cifar_resnet", "readers").load_dataset
    for name, split in zip(("train", "val"), load_dataset("cifar10", args.data_dir.expanduser())):
        images = split.images.permute(0, 2, 3, 1).numpy()
        write_image_folder(args.dest / name, (images, split.labels.numpy()), split.classes)


if __name__ == "__main__":
    main()
