"""A tiny job for lightning_resnet. On the `folder` fixture it has four steps an epoch."""

import csv

from . import ROOT, load_script

script = load_script("lightning_resnet/train.py")
resnet_module = load_script("lightning_resnet/resnet_module.py")
data = load_script("lightning_resnet/data.py")
flags = load_script("lightning_resnet/flags.py")
Classifier = resnet_module.Classifier
SCRIPT = ROOT / "lightning_resnet" / "train.py"
MACHINE = "--device cpu --precision fp32 --workers 0"
BASE = f"--width 16 --stem pooled --image-size 24 --batch-size 6 --epochs 2 {MACHINE}"
EVERYTHING = "--mixup-alpha 0.2 --cutmix-alpha 1 --trivial-augment --random-erasing 0.5"
EVERYTHING += " --ema-decay 0.7 --label-smoothing 0.1 --warmup-epoch 1"


def logged(folder, name):
    """What Lightning's CSV logger has under a name, by step."""
    paths = sorted(folder.glob("csv/*/metrics.csv"))
    rows = [row for path in paths for row in csv.DictReader(path.read_text().splitlines())]
    return {int(row["step"]): float(row[name]) for row in rows if row.get(name)}


def predictions(folder):
    return list(csv.DictReader((folder / "predictions.csv").read_text().splitlines()))
