import errno
import os
import re
import signal
import site
import subprocess
from pathlib import Path

import pytest

from vision_recipes.cli import main
from vision_recipes.copying import fit_page
from vision_recipes.examples import EXAMPLES

from support import ROOT, refusal, run_python

PAGE = """Run `python demo/train.py` into runs/demo/1. Read [the loop](train.py#L1),
[meters](../common/meters.py), [the limits](../docs/limits.md#size) and [this](train_ipu.py).
"""
LEAN_PAGE = """Run `python train.py` into runs/demo/1. Read [the loop](train.py#L1),
[meters](common/meters.py), the limits (`docs/limits.md` in vision-recipes) and \
this (`demo/train_ipu.py` in vision-recipes).
"""


def code_files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}


def copys_tests(*flags, status=0):
    # -S leaves out the editable install's hook, and so every way to the checkout.
    libraries = {"PYTHONPATH": os.pathsep.join(site.getsitepackages()), "HF_HUB_OFFLINE": "1"}
    return run_python("-S -m pytest -q", *flags, cwd="project", env=libraries, status=status).stdout


def test_a_page_is_fitted_to_the_copy():
    assert fit_page(PAGE, "demo", ["train_ipu.py"]) == LEAN_PAGE
    assert "[this](train_ipu.py)" in fit_page(PAGE, "demo", [])


@pytest.mark.parametrize("lean", [False, True], ids=["whole", "lean"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_copy_has_its_code_and_pages_with_no_broken_link(example, lean):
    main(["copy", example, "project", *["--lean"] * lean])
    project, expected = Path("project"), code_files(ROOT / example)
    if lean:
        expected = {name for name in expected if not re.search("ipu|horovod", name)}
        assert not re.search("ipu|horovod", " ".join(path.name for path in project.iterdir()))
    own = {name for name in code_files(project) if not name.startswith(("common/", "tests/"))}
    assert own == expected
    for page in ("README.md", "EDITS.md"):
        prose = re.sub(r"```.*?```", "", (project / page).read_text(encoding="utf-8"), flags=re.S)
        links = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
        assert "] (" not in prose
        assert [link for link in links if ".." in link or not (project / link).exists()] == []


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("fault", ["full disk", "SIGTERM"])
def test_a_copy_is_whole_or_absent(fault, existed, monkeypatch):
    if existed:
        Path("project").mkdir()
    write_bytes = Path.write_bytes

    def write_until_the_tests(path, content):
        write_bytes(path, content)
        if path.name == "conftest.py" and fault == "SIGTERM":
            signal.raise_signal(signal.SIGTERM)
        elif path.name == "conftest.py":
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", write_until_the_tests)
    with pytest.raises(SystemExit, match="143" if fault == "SIGTERM" else "2"):
        main(["copy", "cifar_resnet", "project"])
    assert list(Path().rglob("*")) == [Path("project")] * existed


def test_a_copy_replaces_nothing(capsys):
    Path("notes.txt").write_text("mine")
    for destination in (".", "notes.txt"):
        assert "not empty" in refusal(capsys, main, ["copy", "cifar_resnet", destination])
    assert list(Path().iterdir()) == [Path("notes.txt")]


def test_git_ignores_runs_and_keeps_the_code():
    main(["copy", "cifar_resnet", "project"])
    subprocess.run(["git", "init", "-q"], cwd="project", check=True)
    paths = ["runs/cifar_resnet/1/result.json", "common/__pycache__/a.pyc", "train.py"]
    ignored = subprocess.check_output(["git", "check-ignore", *paths], cwd="project", text=True)
    assert ignored.split() == paths[:2]


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_lean_copy_passes_its_own_tests(example):
    main(["copy", example, "project", "--lean"])
    assert " passed" in copys_tests()
    assert not Path("project/runs").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "example, file, right, wrong, test",
    [
        (
            "lightning_resnet",
            "resnet_module.py",
            '"interval": "step"',
            '"interval": "epoch"',
            "cosine",
        ),
        ("caffe2_port", "optimizer.py", '"decay": 0}', '"decay": weight_decay}', "biases"),
    ],
)
def test_a_copys_tests_catch_the_lessons_edits(example, file, right, wrong, test):
    main(["copy", example, "project"])
    path = Path("project", file)
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    printed = copys_tests("-k", test, status=1)
    assert "1 failed" in printed and "approx" in printed
