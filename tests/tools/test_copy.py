import os
import re
import site
import subprocess
from pathlib import Path

import pytest

from tools.cli import main
from tools.copy_readme import fit_readme
from tools.examples import EXAMPLES

from support import ROOT, run_python

BACK_END_FILES = re.compile(r"\w*ipu\w*\.py|train_horovod|\w+_instances\.py|requirements-ipu")
README = """# demo

Run `python demo/train.py`, read [the loop](train.py#L1), [meters](../common/meters.py) and
[the limits](../docs/limits.md#size), or see [results](#results) and [IPUs](#on-ipus).

| File | Job |
|---|---|
| `train_ipu.py` | IPUs |
| `train.py` | the loop |

## On IPUs

```sh
# not a heading
poprun
```

### Their limits

None.

## Results

- One item, which names
  `train_ipu.py` later.
- Another.

```python
x = table["a"](b)
```

## Copy it

Gone.
"""
LEAN_README = """# demo

Run `python train.py`, read [the loop](train.py#L1), [meters](common/meters.py) and
the limits (vision-recipes' docs/limits.md), or see [results](#results) and IPUs.

| File | Job |
|---|---|
| `train.py` | the loop |

## Results

- Another.

```python
x = table["a"](b)
```

"""


def code_files(folder):
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.py")}


def copys_tests(*flags, status=0):
    # -S leaves out the editable install's hook, and so every way to the checkout.
    libraries = {"PYTHONPATH": os.pathsep.join(site.getsitepackages()), "HF_HUB_OFFLINE": "1"}
    return run_python("-S -m pytest -q", *flags, cwd="project", env=libraries, status=status).stdout


def test_a_readme_is_fitted_to_the_copy():
    files = ["train.py", "common/meters.py"]
    assert fit_readme(README, "demo", files, ["train_ipu.py"]) == LEAN_README
    whole = fit_readme(README, "demo", [*files, "train_ipu.py"], [])
    assert "[IPUs](#on-ipus)" in whole and "# not a heading\npoprun" in whole


@pytest.mark.parametrize("lean", [False, True], ids=["whole", "lean"])
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_copy_has_its_code_and_a_readme_that_tells_of_no_other(example, lean):
    main(["copy", example, "project", *["--lean"] * lean])
    project, expected = Path("project"), code_files(ROOT / example)
    readme = (project / "README.md").read_text(encoding="utf-8")
    if lean:
        expected = {name for name in expected if not BACK_END_FILES.search(name)}
        assert not BACK_END_FILES.search(f"{readme} {list(project.iterdir())}")
    own = {name for name in code_files(project) if not name.startswith(("common/", "tests/"))}
    assert own == expected
    links = re.findall(r"\]\((?!https?:)([^)#]+)", re.sub(r"```.*?```", "", readme, flags=re.S))
    assert [link for link in links if ".." in link or not (project / link).exists()] == []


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
        ("caffe2_port", "c2_optimizer.py", '"decay": 0}', '"decay": weight_decay}', "biases"),
    ],
)
def test_a_copys_tests_catch_the_lessons_edits(example, file, right, wrong, test):
    main(["copy", example, "project"])
    path = Path("project", file)
    assert right in path.read_text()
    path.write_text(path.read_text().replace(right, wrong))
    printed = copys_tests("-k", test, status=1)
    assert "1 failed" in printed and "approx" in printed
