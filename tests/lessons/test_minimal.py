"""What the one-file lessons have in common."""

import ast
import shutil
import sys

import pytest

from vision_recipes import cli

from support import ROOT, load_script, needs_hub, refusal, words

ELASTIC, LIGHTNING, DINO = ON_FOLDERS = [
    f"{example}/minimal.py" for example in ("imagenet_elastic", "lightning_resnet", "dino_linear")
]
ON_CIFAR = ["cifar_resnet/minimal.py", "cifar_resnet/minimal_parallel.py"]
LIBRARIES = {"numpy", "pytorch_lightning", "timm", "torch", "torchvision"}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    place = tmp_path_factory.mktemp("lessons") / "digits"
    cli.main(words("sample-data", place))
    return place


@pytest.mark.parametrize("path", [*ON_FOLDERS, *ON_CIFAR, "caffe2_port/minimal.py"])
def test_a_lesson_imports_only_libraries(path):
    imported = set()
    for node in ast.walk(ast.parse((ROOT / path).read_text())):
        if isinstance(node, ast.Import):
            imported.update(alias.name.split(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.add("." if node.level else node.module.split(".")[0])
    assert "torch" in imported and imported - sys.stdlib_module_names <= LIBRARIES


@pytest.mark.slow
@pytest.mark.parametrize(("path", "size"), [(ELASTIC, 32), (LIGHTNING, 32), (DINO, 56)])
def test_a_lesson_learns_the_digits_in_four_epochs(path, size, digits, capsys):
    lesson = load_script(path)
    if path == DINO:
        needs_hub(f"timm/{lesson.BACKBONE}")
    top1 = lesson.main(words(digits, "--epochs 4 --image-size", size))["top1"]
    assert capsys.readouterr().out.endswith(f"\ntop-1 {top1:.2f}%\n")
    assert top1 > 80


@pytest.mark.parametrize("path", ON_FOLDERS)
def test_a_missing_folder_is_named(path, capsys):
    assert "nowhere" in refusal(capsys, load_script(path).main, ["nowhere"])


@pytest.mark.parametrize("path", ON_FOLDERS)
@pytest.mark.parametrize("split", ["train", "val"])
def test_splits_with_different_classes_are_refused(path, split, folder, capsys):
    shutil.copytree(folder, "data")
    shutil.rmtree(f"data/{split}/ant")
    assert "the class ant" in refusal(capsys, load_script(path).main, ["data"])


@pytest.mark.parametrize(
    ("path", "flags"),
    [(path, "--epochs 0") for path in ON_FOLDERS + ON_CIFAR]
    + [(path, "--lr nan") for path in ON_FOLDERS + ON_CIFAR]
    + [(path, "--batch-size 61") for path in [ELASTIC, LIGHTNING, *ON_CIFAR]]
    + [(DINO, "--image-size 32")],
)
def test_a_flag_that_cannot_work_is_named(path, flags, folder, cifar, capsys):
    data = words("--data-dir", cifar) if path in ON_CIFAR else words(folder)
    assert flags.split()[0] in refusal(capsys, load_script(path).main, data + words(flags))
