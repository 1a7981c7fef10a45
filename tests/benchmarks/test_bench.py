"""`make bench` at a tiny size."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks import bench, fine_tuning, gpu_check, runner

from support import load_script, needs_hub, words
from support.cifar import write_cifar


@pytest.fixture
def data(folder):
    """Enough for one step of the CIFAR baseline, and for three steps of 32 photographs."""
    data = write_cifar(Path("data"), train=256)
    for name in ("imagenette", "cifar10-2k"):
        shutil.copytree(folder, data / name)
    for image in list(data.glob("imagenette/train/*/*")):
        for copy in range(3):
            shutil.copy(image, image.with_stem(f"{image.stem}-{copy}"))
    return data


def cells(printed, name):
    (line,) = [line for line in printed.splitlines() if line.startswith(f"| {name} |")]
    return line.strip("| ").split(" | ")[1:]


@pytest.mark.slow
def test_the_ratio_is_that_of_two_real_runs(data, capsys):
    flags = "imagenet_elastic --archs shufflenet_v2_x0_5 --steps 1 --repeats 1 --device cpu --data"
    bench.main(words(flags, data))
    theirs, ours, ratio = map(float, cells(capsys.readouterr().out, "shufflenet_v2_x0_5"))
    assert ratio == pytest.approx(ours / theirs, rel=0.05)


def test_both_sides_of_every_table_get_the_device(data, monkeypatch, capsys):
    devices = {}

    def pretend(script, *flags):
        """Parse the command as its script would. The baseline gets 10 images/s, an example 30."""
        measured = {"printed": "", "wall": 2.0, "peak_gb": 1.0}
        name = "/".join(Path(script).parts[-2:])
        if name == "benchmarks/plain.py":
            devices[flags[0]] = flags[flags.index("--device") + 1]
            measured["printed"] = json.dumps({"images_per_second": 10, "top1": 50})
        elif name.endswith("train.py"):
            parser = load_script(name.replace("train", "flags")).build_parser()
            given = [str(flag).replace("train_data", "train-data") for flag in flags]
            devices[name] = parser.parse_args(given).device
            scores = {"top1": 90, "knn_top1": 80, "extraction_images_per_second": 30}
            result = json.dumps({"images_per_second": 30, **scores})
            Path(flags[flags.index("--output") + 1], "result.json").write_text(result)
        return measured

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(runner, "run", pretend)
    monkeypatch.setattr(bench, "run", pretend)
    examples = [job.__name__ for job in bench.EXAMPLES]
    bench.main(words(*examples, "--repeats 1 --device cuda --data", data))
    assert len(devices) == 3 + 5 and set(devices.values()) == {"cuda"}
    assert cells(capsys.readouterr().out, "resnet50")[2] == "3.00"


@pytest.mark.slow
def test_the_gpu_check_measures_every_example_at_a_tiny_size(capsys):
    gpu_check.main(words("--device cpu --size tiny"))
    printed = capsys.readouterr().out
    for job in bench.EXAMPLES:
        assert float(cells(printed, job.__name__)[2].replace(",", "")) > 0


@pytest.mark.slow
def test_fine_tuning_with_no_flags_tells_left_from_right(capsys):
    needs_hub("timm/resnet18.a1_in1k")
    fine_tuning.main(words("--sets arrows --epochs 5 --peers"))
    assert float(cells(capsys.readouterr().out, "imagenet_elastic")[1]) >= 95
    assert Path("fine_tuning.png").exists()
