"""Run `pytest` after an edit. It needs no download and no GPU."""

import pytest
import torch
from timm.models.vision_transformer import VisionTransformer

import train

DATA = "--data data --cache_dir cache --workers 0 --device cpu --precision fp32"
BACKBONE = "--weights backbone.pth"


def test_the_head_learns_and_its_checkpoint_scores_the_same(colours: None) -> None:
    torch.manual_seed(0)  # even a random backbone's features tell colours apart
    tiny = VisionTransformer(32, patch_size=8, num_classes=0, embed_dim=64, depth=4, num_heads=1)
    torch.save(tiny.state_dict(), "backbone.pth")

    result = train.main(f"{DATA} {BACKBONE} --image-size 32 --epochs 5 --batch-size 12".split())
    assert result["top1"] > 90
    assert result["knn_top1"] > 90
    assert result["val_loss"] < 0.5  # an untrained head's is log 3, or 1.1

    again = train.main([*f"{DATA} {BACKBONE}".split(), "--evaluate", str(result["checkpoint"])])
    assert again["val_loss"] == pytest.approx(result["val_loss"], abs=1e-4)
