"""plumbing.py, harness.py and ranks.py, which are the same files in every example."""

from __future__ import annotations

import io
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
import torchvision
from torch import nn

import harness
import plumbing
from plumbing import (
    FREE,
    KEPT,
    DamagedFileError,
    UsageError,
    flag,
    read_tensors,
    safe_printing,
    short_errors,
)
from ranks import naming_lost_peers
from support import assert_identical, refusal

CONTENT = {"weights": {"a": torch.arange(300.0), "b": torch.ones(2, 3)}, "step": 7}


def is_refused_or_the_same(damaged):
    Path("damaged.pt").write_bytes(damaged)
    try:
        content = read_tensors(Path("damaged.pt"))
    except DamagedFileError:
        return "refused"
    assert_identical(content, CONTENT)
    return "same"


@pytest.fixture(scope="module")
def whole():
    file = io.BytesIO()
    torch.save(CONTENT, file)
    return file.getvalue()


@pytest.mark.parametrize("seed", range(3))
def test_damage_at_random_offsets_is_refused_or_harmless(seed, whole):
    draw, outcomes = random.Random(seed), set()
    for _ in range(200):
        damaged, start = bytearray(whole), draw.randrange(len(whole))
        length = draw.choice([1, 4, 512])
        flipped = bytes([whole[start] ^ 1 << draw.randrange(8)])
        kinds = [(1, flipped), (length, bytes(length)), (length, draw.randbytes(length))]
        span, replacement = draw.choice([*kinds, (length, b""), (len(whole), b"")])
        damaged[start : start + span] = replacement
        outcomes.add(is_refused_or_the_same(damaged))
    assert outcomes == {"refused", "same"}  # padding and time stamps do not matter


def test_every_bit_of_a_tensors_directory_entry(whole):
    """No checksum covers the archive's directory."""
    start = whole.rindex(b"PK\1\2", 0, whole.rindex(b"data/0"))
    outcomes = set()
    for bit in range(8 * 46):
        damaged = bytearray(whole)
        damaged[start + bit // 8] ^= 1 << bit % 8
        outcomes.add(is_refused_or_the_same(damaged))
    assert outcomes == {"refused", "same"}


@dataclass(frozen=True)
class Config:
    seed: int = flag(0, "")
    top_k: float = flag(5, "100% of it", "--top_k")
    teacher: Path | None = flag(None, "")
    sizes: tuple[int, ...] = flag((1, 2), "")
    fast: bool = flag(True, "")
    epochs: int = flag(3, "", resume=KEPT)
    device: str = flag("auto", "", resume=FREE)


def typed(line):
    return plumbing.typed_flags(Config, None, line.split())


def test_only_typed_flags_are_given_and_as_their_annotations_say(capsys):
    assert typed("--seed=0") == {"seed": 0}
    assert (
        typed("--top_k 0.5 --no-fast")
        == typed("--top-k 0.5 --no-fast")
        == {"top_k": 0.5, "fast": False}
    )
    assert typed("--teacher a --sizes 3 4 5") == {"teacher": Path("a"), "sizes": (3, 4, 5)}
    with pytest.raises(SystemExit):
        typed("--help")
    assert "100% of it (default: 5)" in capsys.readouterr().out


def test_a_resume_inherits_what_is_left_out_and_refuses_what_contradicts():
    first = Config(**typed("--seed 3 --epochs 20 --teacher a --sizes 7 --device cpu"))
    torch.save(plumbing.values_of(first, plumbing.FIXED, KEPT), "settings.pt")
    saved = read_tensors(Path("settings.pt"))

    def resumed(line):
        return Config(**plumbing.resumed(Config, saved, typed(line)))

    assert resumed("--device cpu") == resumed("--device cpu --teacher a --sizes 7") == first
    assert (resumed("--epochs 30").epochs, resumed("").device) == (30, "auto")
    with pytest.raises(UsageError, match="--seed 3, not 0"):
        resumed("--seed 0")


def test_ranks_that_differ_all_take_fp32(monkeypatch):
    for other, agreed in ("bf16", "bf16"), ("fp16", "fp32"):
        monkeypatch.setattr(plumbing, "gather", lambda own, other=other: [own, other])
        assert plumbing.choose_precision("bf16", torch.device("cpu")) == agreed


def test_auto_precision_looks_at_the_model(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    with torch.device("meta"):
        names = ("resnet18", "shufflenet_v2_x0_5", "vit_b_32")
        models = [torchvision.models.get_model(name) for name in names]

    def choices(device):
        return [plumbing.choose_precision("auto", torch.device(device), each) for each in models]

    assert choices("cpu") == ["bf16", "fp32", "bf16"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    assert choices("cuda") == ["fp16", "fp16", "bf16"]
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert choices("cuda") == ["fp16"] * 3


@pytest.mark.parametrize(
    ("device", "version", "padding", "channels_last"),
    [
        ("cpu", "2.13.0", 1, True),
        ("mps", "2.14.1", 0, False),
        ("cuda", "2.9.1", 1, False),
        ("cuda", "2.9.1", 0, True),
        ("cuda", "2.14.1", 1, True),
    ],
)
def test_channels_last_is_avoided_where_its_gradients_are_wrong(
    device, version, padding, channels_last, monkeypatch
):
    class OnDevice(torch.Tensor):
        """A mock: it computes on the CPU."""

        is_cuda = device == "cuda"

    OnDevice.device = torch.device(device)
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    model = nn.Sequential(nn.Conv2d(3, 4, 2), nn.AvgPool2d(3, 1, padding), nn.Flatten())
    harness.choose_memory_format(model, torch.zeros(1, 3, 8, 8).as_subclass(OnDevice), 4)
    assert model[0].weight.is_contiguous() != channels_last


def test_a_failure_to_communicate_keeps_its_cause():
    error = torch.distributed.DistBackendError("NCCL error\nLast error:\nDuplicate GPU detected")
    with pytest.raises(OSError, match=r"cannot communicate.*Duplicate GPU"), naming_lost_peers(0):
        raise error


def fail(error):
    with short_errors():
        raise error


@pytest.mark.parametrize("error", [torch.OutOfMemoryError("CUDA out of memory"), MemoryError()])
def test_a_shortage_of_memory_is_named(error, capsys):
    assert "--batch-size" in refusal(capsys, fail, error)


def test_a_real_failed_allocation_is_named_and_a_bug_keeps_its_traceback(capsys):
    assert "out of memory" in refusal(capsys, short_errors()(torch.empty), 10**17)
    with pytest.raises(ValueError, match="bug"):
        fail(ValueError("bug"))


def test_a_name_in_another_encoding_is_printed_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    with safe_printing():
        print("caf\udce9.jpg")
    assert sys.stdout.buffer.getvalue() == b"caf\\udce9.jpg\n"


def test_an_optimizer_state_takes_its_weights_layout():
    def adam(memory_format):
        layer = torch.nn.Conv2d(2, 2, 2).to(memory_format=memory_format)
        return layer, torch.optim.Adam(layer.parameters())

    layer, trained = adam(torch.contiguous_format)
    layer(torch.randn(1, 2, 2, 2)).sum().backward()
    trained.step()
    saved = harness.optimizer_state(trained)
    layer, fresh = adam(torch.channels_last)
    harness.adopt_optimizer(fresh, layer, 0.001, saved)
    assert_identical(fresh.state_dict()["state"], saved["state"])
    assert fresh.state[layer.weight]["exp_avg"].stride() == layer.weight.stride()
