import pytest
import torch

from support import words
from support.dino import tiny_vit


@pytest.fixture
def tiny_job(cifar, folder, request):
    """For an example, the flags that name its data, and those of a small model and a short run."""
    torch.save(tiny_vit(), "vit.pth")
    jobs = {
        "cifar_resnet": (["--data-dir", cifar], "--recipe quick"),
        "imagenet_elastic": ([folder], "--arch squeezenet1_1 --image-size 32 --lr 0.001"),
        "lightning_resnet": (["--imagenet-data-path", folder], "--width 16 --image-size 16"),
        "dino_linear": (
            ["--cache_dir cache --pretrained_weights vit.pth --data_path", folder],
            "--image-size 24 --n_last_blocks 1 --lr 0.1",
        ),
        "caffe2_port": (
            [],
            "--num_layers 18 --resnext_width_per_group 1 --image_size 32 --lr 1e-9",
        ),
    }

    def job(name):
        data, model = jobs[name]
        if name == "caffe2_port":
            data = request.getfixturevalue("databases")
        return words(*data), words(model, "--batch-size 6 --epochs 2")

    return job
