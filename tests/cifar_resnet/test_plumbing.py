"""plumbing.py, which is the same file in every example."""

import io
import random
import sys
from argparse import Namespace
from pathlib import Path

import pytest
import torch

from plumbing import (
    DamagedFileError,
    UsageError,
    agreed_precision,
    flag_group,
    given_flags,
    load_optimizer,
    new_parser,
    parse_flags,
    read_tensors,
    resumed_settings,
    safe_printing,
    short_errors,
)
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


def test_a_flag_typed_with_its_default_value_counts_as_given():
    parser = new_parser(None)
    flag = flag_group(parser, "flags")
    flag("--seed", int, 0, "")
    flag("--top_k", int, 5, "")
    flag("--resume", bool, False, "")
    assert given_flags(parse_flags(parser, ["--seed=0"], Namespace())) == {"seed": 0}
    assert parse_flags(parser, ["--top-k", "1", "--resume"], Namespace()).given == [
        "resume",
        "top_k",
    ]


def test_a_resume_inherits_what_is_left_out_and_refuses_what_contradicts():
    saved = {"epochs": 20, "seed": 3}
    assert resumed_settings(saved, {"device": "cpu"}) == saved
    assert resumed_settings(saved, {"epochs": 30, "seed": 3}) == {"epochs": 30, "seed": 3}
    with pytest.raises(UsageError, match="--seed 3, not 0"):
        resumed_settings(saved, {"seed": 0})


def test_ranks_that_differ_all_take_fp32():
    assert agreed_precision(["bf16", "bf16"]) == "bf16"
    assert agreed_precision(["bf16", "fp16"]) == "fp32"


def fail(error):
    with short_errors():
        raise error


@pytest.mark.parametrize(
    ("error", "advice"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB"), "--batch-size"),
        (MemoryError(), "--batch-size"),
        (RuntimeError("DataLoader worker (pid 7) is killed by signal: Killed."), "fewer workers"),
        (RuntimeError("Traceback\n\nunable to write to file </torch_1_2_3>"), "/dev/shm"),
    ],
)
def test_a_shortage_is_named(error, advice, capsys):
    assert advice in refusal(capsys, fail, error)


def test_a_real_failed_allocation_is_named_and_a_bug_keeps_its_traceback(capsys):
    assert "out of memory" in refusal(capsys, short_errors()(torch.empty), 10**17)
    with pytest.raises(ValueError, match="bug"):
        fail(ValueError("bug"))


def test_a_name_in_another_encoding_is_printed_escaped(monkeypatch):
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "utf-8"))
    with safe_printing():
        print("caf\udce9.jpg")
    assert sys.stdout.buffer.getvalue() == b"caf\\udce9.jpg\n"


def test_an_optimizer_state_takes_its_weights_layout_and_must_be_whole():
    def adam(memory_format):
        layer = torch.nn.Conv2d(2, 2, 2).to(memory_format=memory_format)
        return layer, torch.optim.Adam(layer.parameters())

    layer, trained = adam(torch.contiguous_format)
    layer(torch.randn(1, 2, 2, 2)).sum().backward()
    trained.step()
    saved = trained.state_dict()
    layer, fresh = adam(torch.channels_last)
    load_optimizer(fresh, saved)
    assert_identical(fresh.state_dict()["state"], saved["state"])
    assert fresh.state[layer.weight]["exp_avg"].stride() == layer.weight.stride()
    del saved["state"][1]["exp_avg"]
    with pytest.raises(UsageError, match="lacks exp_avg"):
        load_optimizer(fresh, saved)
