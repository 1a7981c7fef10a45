"""Installing, copying and following the manual."""

import math
import os
import re
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from vision_recipes import examples
from vision_recipes.cli import main
from vision_recipes.examples import EXAMPLES

from support import ROOT, environment, needs_hub, refusal, result, run_python, words

PAGES = [
    *ROOT.glob("*.md"),
    *ROOT.glob("docs/*.md"),
    *ROOT.glob("[!.]*/README.md"),
    *ROOT.glob("*/EDITS.md"),
]
TOP1 = r"result: loss \S+ +top-1 ([\d.]+)%"
PACKAGE = "source/vision_recipes"
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"


def shell(commands, **options):
    done = subprocess.run(
        ["bash", "-ec", commands],
        env=environment(PATH=PATH, CUDA_VISIBLE_DEVICES=""),
        capture_output=True,
        text=True,
        **options,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", page.read_text(), re.S)[1]


def broken_links(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    links = [each for each in re.findall(r"\]\(([^)]+)\)", prose) if "://" not in each]
    return [link for link in links if not leads_somewhere(page, link)]


def leads_somewhere(page, link):
    """Whether the file exists, and has the heading that follows the #, as GitHub spells it."""
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not anchor or not target.exists():
        return target.exists()
    headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
    return anchor in {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_to_files_that_hold_what_they_name(page):
    assert broken_links(page) == []
    for name, target in re.findall(r"\[`(\w+)`\]\(([^)]+\.py)\)", page.read_text()):
        assert re.search(rf"(def|class) {name}\b", (page.parent / target).read_text()), name


def test_the_front_page_quotes_the_code_and_its_sizes():
    page = ROOT / "README.md"
    for function in first_block(page, "python").split("\n\n\n"):
        assert function in (ROOT / "imagenet_elastic/train.py").read_text()
    for example in EXAMPLES:
        row = re.search(rf"\[{example}\].*\| (\S+) \| (\S+) \|", page.read_text())
        lines = {path.name: path.read_text().count("\n") for path in (ROOT / example).glob("*.py")}
        shown = [int(number.replace(",", "")) for number in row.groups()]
        assert shown == pytest.approx([lines["train.py"], sum(lines.values())], rel=0.05)


@pytest.mark.slow
def test_lesson_2_kills_a_run_and_resumes_it_on_more_processes(folder):
    lesson = (ROOT / "docs/lessons.md").read_text().split("\n## ")[2]
    first, second = re.findall(r"```sh\n(.*?)```", lesson, re.S)
    Path("imagenet_elastic").symlink_to(ROOT / "imagenet_elastic")
    Path("digits").symlink_to(folder)
    job = first.splitlines()[0].replace("--epochs 4", "--epochs 50 --batch-size 6")
    printed = shell(f"export PET_LOCAL_ADDR=127.0.0.1\n{job}\n{second}")
    before, step = re.search(r"(.*)\nresuming runs/cut.pt at step (\d+)", printed).groups()
    assert before.startswith(f"step {step}/200") and int(step) < 200
    assert "step 200/200" in printed


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_copy_trains_without_the_checkout(example, tiny_job, capsys):
    main(["copy", example, "project"])
    assert "not empty" in refusal(capsys, main, ["copy", example, "project"])
    readme = Path("project/README.md")
    scripts = re.findall(r"python (\S+\.py)", readme.read_text())
    assert scripts and all(Path("project", script).exists() for script in scripts)
    assert broken_links(readme) == [] and Path("project/LICENSE").exists()

    # -S leaves out the editable install's hook, and so every way to the checkout.
    data, job = tiny_job(example)
    libraries = {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    run_python("-S project/train.py", *data, *job, "--max-steps 1 --output run", env=libraries)
    assert result(Path("run"))["val_count"] == (23 if example == "cifar_resnet" else 13)


def test_help_and_version_import_no_library():
    for flag in ("--help", "--version"):
        done = run_python("-X importtime -m vision_recipes.cli", flag, cwd=ROOT)
        assert done.stdout and not re.search("torch|numpy|matplotlib", done.stderr)


def test_a_missing_extra_gets_an_install_hint(capsys, monkeypatch):
    monkeypatch.setattr(examples, "find_spec", lambda name: name != "timm")
    message = refusal(capsys, main, ["dino_linear", "--help"])
    assert "needs timm" in message and "[dino-linear]" in message


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES)
def test_the_first_commands_of_each_readme_give_what_it_shows(example):
    if example == "dino_linear":
        needs_hub("facebook/dinov2-small")
    if example == "imagenet_elastic":
        needs_hub("timm/resnet18.a1_in1k")
    Path(example).symlink_to(ROOT / example)
    page = ROOT / example / "README.md"
    printed = shell(first_block(page, "sh"))
    shown = first_block(page, "text")
    assert re.search(r"global batch .*|class tokens .*", shown)[0] in printed
    ours, promised = (float(re.search(TOP1, text)[1]) for text in (printed, shown))
    # Another CPU rounds in another way, so allow three standard errors of a score on 360 images.
    assert ours > promised - 3 * math.sqrt(promised * (100 - promised) / 360) - 1
    assert re.search(r"of 360\nrun folder: .*", shown)[0] in printed


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_and_copies(source, cifar):
    ignored = shutil.ignore_patterns("__pycache__")
    for name in ("vision_recipes", "common", *EXAMPLES):
        shutil.copytree(ROOT / name, Path("source", name), ignore=ignored)
    expected = {
        path.relative_to("source" if path.parts[1] in (*EXAMPLES, "common") else PACKAGE)
        for path in Path("source").rglob("*.*")
    }
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, "source")
    if source == "wheel":
        run_python("-m pip wheel --no-deps ./source")
        (package,) = Path().glob("*.whl")
        tops = {name.partition("/")[0] for name in zipfile.ZipFile(package).namelist()}
        assert {name for name in tops if "dist-info" not in name} == {"vision_recipes"}
    else:
        commit = "git -c user.name=test -c user.email=test@example.org commit -qm test"
        shell(f"git init -q && git add . && {commit}", cwd="source")
        package = f"git+{Path('source').resolve().as_uri()}"
    # A new environment that borrows this one's libraries, but not its install of the project.
    run_python("-m venv --without-pip env")
    run_python("-m pip --python env install --no-deps", package)
    next(Path("env").glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(
        site.getsitepackages()[0]
    )
    shutil.rmtree("source")
    (installed,) = Path("env").glob("lib/*/site-packages/vision_recipes")
    for path in expected:
        assert (installed / path).is_file() or (installed / "bundled" / path).is_file()

    flags = " ".join(
        words("--recipe quick --batch-size 6 --num-replicas 2 --device cpu --data-dir", cifar)
    )
    commands = [
        f"cifar_resnet {flags} --output run",
        "plot run",
        "predict run run/curves.png > labels.jsonl",
        "copy lightning_resnet project",
    ]
    shell("\n".join(f"env/bin/vision-recipes {command}" for command in commands))
    assert result(Path("run"))["val_count"] == 23
    assert "probabilities" in Path("labels.jsonl").read_text()
    assert (
        Path("project/presets.yaml").read_text()
        == (ROOT / "lightning_resnet/presets.yaml").read_text()
    )
