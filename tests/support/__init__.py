"""What the tests of all examples use."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from vision_recipes.examples import example_module

ROOT = Path(__file__).resolve().parents[2]
STORED = ROOT / "tests" / "stored"  # a tiny file of each released format


def load_script(path):
    """Import a file such as dino_linear/train.py with its own siblings, whose names all five share.

    Each example has its own copy of the shared files, so patch those through this function too.
    """
    return example_module(*path.removesuffix(".py").split("/"))


def words(*parts):
    """A command line. Strings are split at spaces; paths and numbers are one word each."""
    return [
        word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])
    ]


def environment(**more):
    return {
        **os.environ,
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": socket.if_indextoname(1),
        **more,
    }


def run_python(*parts, status=0, env=None, cwd=None, timeout=600):
    done = subprocess.run(
        [sys.executable, *words(*parts)],
        capture_output=True,
        text=True,
        env=environment(**(env or {})),
        cwd=cwd,
        timeout=timeout,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def torchrun(processes, *parts, **options):
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node"
    return run_python(launch, processes, *parts, **options)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def refusal(capsys, call, *args, **kwargs):
    """The message of a call that must end as a user's mistake does: two lines at most, status 2."""
    capsys.readouterr()
    with pytest.raises(SystemExit) as ended:
        call(*args, **kwargs)
    message = capsys.readouterr().err
    assert ended.value.code == 2
    assert 1 <= len(message.splitlines()) <= 2, message
    return message


def result(folder):
    return json.loads((folder / "result.json").read_text())


def metrics(folder, *leave_out):
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{key: value for key, value in row.items() if key not in leave_out} for row in rows]


def untimed_metrics(folder):
    return metrics(folder, "seconds", "images_per_second")


def weights(path):
    return torch.load(path, map_location="cpu", weights_only=True)["state_dict"]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def needs_hub(repository):
    """The path of a published model's weights. Offline, the test skips."""
    from huggingface_hub import hf_hub_download

    try:
        return hf_hub_download(repository, "model.safetensors")
    except Exception as error:
        pytest.skip(f"needs {repository} from Hugging Face ({type(error).__name__})")


def assert_same_update(actual, expected, start):
    """Compare changes, not values: small steps leave any two sets of weights close."""
    keys = [key for key in start if key.endswith(("weight", "bias"))]
    error, change = (
        torch.cat([(each[key] - expected[key]).flatten() for key in keys]).norm().item()
        for each in (actual, start)
    )
    assert error < 0.04 * change  # rounding may tip a ReLU, which moves gradients by a percent
