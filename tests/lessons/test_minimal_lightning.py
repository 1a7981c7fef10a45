from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torch.nn.functional as F
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR, SequentialLR
from torch.utils.data import DataLoader

from support import load_script, words

lesson = load_script("lightning_resnet/minimal.py")


def test_the_trainer_takes_the_steps_of_a_plain_loop(monkeypatch):
    def create_model(num_classes):
        torch.manual_seed(0)
        return torch.nn.Linear(5, num_classes)

    monkeypatch.setattr(lesson, "create_model", create_model)
    classifier, model = lesson.Classifier(["a", "b", "c"], lr=0.5), create_model(3)
    loader = DataLoader(list(zip(torch.randn(40, 5), torch.arange(40) % 3)), batch_size=4)
    pl.Trainer(max_epochs=3, accelerator="cpu", barebones=True).fit(classifier, loader, loader)

    groups = [{"params": [model.weight], "weight_decay": 5e-4}, {"params": [model.bias]}]
    optimizer = torch.optim.SGD(groups, 0.5, momentum=0.9, nesterov=True)
    phases = [LinearLR(optimizer, 1 / 3, total_iters=2), CosineAnnealingLR(optimizer, 27)]
    schedule = SequentialLR(optimizer, phases, milestones=[3])
    for images, labels in 3 * list(loader):
        optimizer.zero_grad()
        F.cross_entropy(model(images), labels, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    torch.testing.assert_close(classifier.model.state_dict(), model.state_dict())


def test_the_score_is_the_saved_models_with_each_image_counted_once(folder):
    top1 = lesson.main(words(folder, "--image-size 32 --epochs 3 --batch-size 6"))["top1"]
    (checkpoint,) = Path("lightning_logs").rglob("*.ckpt")
    classifier = lesson.Classifier.load_from_checkpoint(checkpoint, map_location="cpu").eval()
    _, val_set = lesson.load_folders(folder, 32)
    hits = sum(classifier(image[None]).argmax().item() == label for image, label in val_set)
    assert 0 < hits < 13  # or any weighting of the batches would give the same mean
    assert top1 == pytest.approx(100 * hits / 13)
    assert classifier.hparams["classes"] == val_set.classes
