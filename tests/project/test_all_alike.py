"""What the five examples promise alike."""

import ast
import re
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from vision_recipes.examples import EXAMPLES, requirements

from support import ROOT, free_port, load_script, metrics, refusal, result, torchrun, words

RESULT = {"top1", "top5", "val_loss", "val_count", "images_per_second", "seconds", "checkpoint"}
ROW = {
    "epoch",
    "step",
    "lr",
    "train_loss",
    "train_top1",
    "balanced_top1",
    *(RESULT - {"checkpoint"}),
}
OPTIONAL = {"horovod", "popdist", "poptorch", "plyvel", "redis", "pillow_heif", "timm"}
OPTIONAL |= {"wandb", "google", "onnx", "onnxruntime", "onnxscript", "safetensors"}
READING_FOLDERS = ["imagenet_elastic", "lightning_resnet", "dino_linear"]
COPIES = dict.fromkeys(["images.py", "predict.py", "export.py"], READING_FOLDERS)
COPIES["cuda_graph.py"] = ["imagenet_elastic", "cifar_resnet"]
GPUS = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
COUNT_GLOO_THREADS = """
import os, runpy, sys
from pathlib import Path
import torch.distributed as dist

def count():
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    with open("threads" + os.environ["RANK"], "a") as file:
        print(sum("gloo" in name for name in names), file=file)

destroy = dist.destroy_process_group
dist.destroy_process_group = lambda: (count(), destroy())
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
count()
"""


def main(example, *flags):
    load_script(f"{example}/train.py").main(words(*flags))


@pytest.mark.parametrize("example", EXAMPLES)
def test_the_shared_flags_lines_and_files(example, tiny_job, capsys):
    data, job = tiny_job(example)
    main(example, *data, *job, "--seed 1 --device cpu --precision fp32 --max-steps 2 --output run")
    printed, final = capsys.readouterr().out, result(Path("run"))
    assert "device cpu, precision fp32, processes 1\n" in printed
    assert re.search(
        r"epochs 2, global batch 6, .*learning rate .*\n\d+ training and \d+ valid", printed
    )
    assert re.search(r"result: loss .* of \d+\nrun folder: run\n$", printed)
    assert final.keys() >= RESULT | {"flags", "versions", "format_version"}
    assert [(row.keys(), row["step"]) for row in metrics(Path("run"))] == [(ROW, 2)]
    assert final["total_steps"] == (20 if example == "cifar_resnet" else 8)  # of 60 or 24 images
    assert torch.load(final["checkpoint"], weights_only=True).keys() >= {
        "format_version",
        "classes",
        "state_dict",
    }

    main(
        example,
        *data,
        "--device cpu --precision fp32 --evaluate",
        Path(final["checkpoint"]),
        "--output again",
    )
    assert result(Path("again"))["val_loss"] == pytest.approx(final["val_loss"], rel=1e-4)
    assert "unrecognized" in refusal(capsys, main, example, *data, "--max-step 2")


@pytest.mark.parametrize("example", EXAMPLES)
def test_resuming_a_finished_run_keeps_its_result(example, tiny_job):
    data, job = tiny_job(example)
    flags = [*data, *job, "--epochs 1 --device cpu --precision fp32 --output run"]
    main(example, *flags)
    first, rows = result(Path("run")), metrics(Path("run"))
    main(example, *flags, "--resume")
    again = result(Path("run"))
    assert again["images_per_second"] == first["images_per_second"] > 0
    assert (again["top1"], metrics(Path("run"))) == (first["top1"], rows)


@pytest.mark.parametrize("example", EXAMPLES)
def test_a_checkpoint_from_a_newer_release_is_refused(example, tiny_job, capsys):
    torch.save({"example": example, "format_version": 99}, "new.pt")
    assert "newer release" in refusal(
        capsys, main, example, *tiny_job(example)[0], "--evaluate new.pt"
    )


@pytest.mark.parametrize("example", ["imagenet_elastic", "caffe2_port"])
def test_a_lost_peer_is_named_and_a_bug_keeps_its_trace(example, tiny_job, monkeypatch, capsys):
    launcher = {"RANK": 0, "LOCAL_RANK": 0, "GROUP_RANK": 0, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    launcher.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=free_port(), TORCHELASTIC_RUN_ID="job")
    for name, value in launcher.items():
        monkeypatch.setenv(name, str(value))
    data, job = tiny_job(example)

    def fail_with(error):
        monkeypatch.setattr(torch.distributed, "init_process_group", Mock(side_effect=error))
        main(example, *data, *job, "--device cpu")

    for error in (
        # gloo words a timeout in either way, by which of its threads notices first.
        RuntimeError("[gloo/transport/tcp/unbound_buffer.cc:78] Timed out waiting 15000ms"),
        RuntimeError("Application timeout caused pair closure"),
        torch.distributed.DistBackendError("NCCL error: remote process exited"),
    ):
        with pytest.raises(SystemExit) as ended:
            fail_with(error)
        told = capsys.readouterr().err
        assert ended.value.code == 2 and "rank 0 lost a peer" in told and str(error) in told
    with pytest.raises(RuntimeError, match="shapes"):
        fail_with(RuntimeError("mat1 and mat2 shapes cannot be multiplied"))


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("example", EXAMPLES)
def test_gloo_has_stopped_before_python_ends(example, tiny_job):
    """A gloo thread that frees a tensor while Python shuts down aborts the process."""
    data, job = tiny_job(example)
    Path("count.py").write_text(COUNT_GLOO_THREADS)
    torchrun(2, "count.py", ROOT / example / "train.py", *data, *job, "--device cpu --max-steps 1")
    for rank in range(2):
        running, left = map(int, Path(f"threads{rank}").read_text().split())
        assert running > 0 and left == 0


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["auto", "fp32", "fp16"])
@pytest.mark.parametrize("device", GPUS)
@pytest.mark.parametrize("example", EXAMPLES)
def test_a_gpu_trains_resumes_and_scores_as_the_cpu_does(example, device, precision, tiny_job):
    if not GPUS[device]:
        pytest.skip(f"needs {device}")
    data, job = tiny_job(example)
    flags = [*data, *job, "--output run --device", device, "--precision", precision]
    main(example, *flags, "--max-steps 3")
    main(example, *flags, "--resume")
    final = result(Path("run"))
    main(
        example,
        *data,
        "--device cpu --precision fp32 --output cpu --evaluate",
        Path(final["checkpoint"]),
    )
    assert final["val_count"] == result(Path("cpu"))["val_count"]
    assert final["val_loss"] == pytest.approx(result(Path("cpu"))["val_loss"], rel=0.05, abs=0.01)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("example", EXAMPLES)
def test_two_ranks_train_over_nccl_and_score_as_one_process_does(example, tiny_job):
    data, job = tiny_job(example)
    flags = [*data, "--device cuda --precision fp32"]
    torchrun(2, ROOT / example / "train.py", *flags, *job, "--output run")
    final = result(Path("run"))
    main(example, *flags, "--output one --evaluate", Path(final["checkpoint"]))
    assert final["val_count"] == result(Path("one"))["val_count"]
    assert final["val_loss"] == pytest.approx(result(Path("one"))["val_loss"], rel=0.01)


@pytest.mark.parametrize("name", COPIES)
def test_the_copies_of_a_file_are_the_same(name):
    assert len({(ROOT / example / name).read_bytes() for example in COPIES[name]}) == 1


@pytest.mark.parametrize("example", EXAMPLES)
def test_every_import_is_a_sibling_or_a_listed_requirement(example):
    files = [*(ROOT / example).rglob("*.py"), *(ROOT / "common").glob("*.py")]
    imported = set()
    for node in (node for path in files for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            imported.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            imported.add(node.module.partition(".")[0])
    listed = {module.partition(".")[0] for module in requirements(example).values()}
    own = {"common", *(path.stem for path in (ROOT / example).iterdir())}
    assert imported - sys.stdlib_module_names - own - OPTIONAL <= listed
