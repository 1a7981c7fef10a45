"""The installed commands take an edited copy's run with that copy's code, and with no other."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from PIL import Image

import vision_recipes
from vision_recipes.cli import main
from vision_recipes.examples import import_script

from support import ROOT, refusal, result, weights, words
from support.edits import edited_copy

ELASTIC_STRIDE = """--- train.py
-    return build_arch(args, num_classes)
+    model = build_arch(args, num_classes)
+    model.features[0].stride = (1, 1)
+    return model
"""
LIGHTNING_STRIDE = """--- resnet_module.py
     model = ScaledResNet(args.model, num_classes, *norm, args.stem, args.width)
+    next(m for m in model.modules() if isinstance(m, nn.Conv2d)).stride = (3, 3)
"""
GREY = """--- {file}
-    return v2.Compose([resize, v2.CenterCrop({size}), v2.PILToTensor()])
+    return v2.Compose([resize, v2.CenterCrop({size}), v2.Grayscale(3), v2.PILToTensor()])
"""
GREY_IN_TRAIN = GREY.format(file="train.py", size="size")
GREY_IN_DATA = GREY.format(file="data.py", size="args.image_size")
EDITS = {
    ("imagenet_elastic", "create_model"): ELASTIC_STRIDE,
    ("lightning_resnet", "create_model"): LIGHTNING_STRIDE,
    ("imagenet_elastic", "validation_transform"): GREY_IN_TRAIN,
    ("lightning_resnet", "validation_transform"): GREY_IN_DATA,
    ("dino_linear", "validation_transform"): GREY_IN_TRAIN,
}


@pytest.mark.parametrize(("example", "seam"), EDITS)
def test_a_run_of_an_edited_copy_needs_its_code(example, seam, flags_of, folder, capsys):
    photo = folder / "val/ant/extra.jpg"
    with edited_copy(example, EDITS[example, seam]) as script:
        run = script()(words(*flags_of(example), "--max-steps 1 --output run"))
        capsys.readouterr()
        script("predict.py")(words("run", photo, "--device cpu"))  # its own scripts take it
        its_own = json.loads(capsys.readouterr().out)

    for size in (None, run["flags"]["image_size"], 48):
        flag = f"--image-size {size}" if size else ""
        for command, argument in ("evaluate", folder), ("predict", photo), ("export", "m.onnx"):
            message = refusal(capsys, main, words(command, "run", argument, flag))
            assert seam in message and "--code" in message
        with pytest.raises(ValueError, match=seam):
            vision_recipes.load("run", image_size=size)
    assert not [*Path().glob("m.*"), *Path().glob("runs/**/result.json")]

    main(words("predict run", photo, "--code project --device cpu"))
    assert json.loads(capsys.readouterr().out) == its_own
    (prediction,) = vision_recipes.load("run", "cpu", code="project").predict(photo, top=5)
    assert prediction.probabilities == its_own["probabilities"]
    main(words("evaluate --code project run", folder, "--device cpu --output again"))
    assert result(Path("again"))["val_loss"] == pytest.approx(run["val_loss"], rel=0.01)
    if seam == "create_model":  # an export cannot state the other edit
        main(words("export run m.safetensors --code project"))
        assert Path("m.safetensors").exists()


def test_a_copy_may_have_a_package_of_its_own_and_common_beside_it(cifar):
    """As one that was copied by hand has."""
    for name, copied in (("cifar_resnet", "mine"), ("common", "common")):
        shutil.copytree(ROOT / name, copied)
    Path("mine/nets").mkdir()
    Path("mine/nets/__init__.py").write_text("from .linear import network")
    Path("mine/nets/linear.py").write_text(
        "from torch import nn\nnetwork = lambda n: nn.Sequential(nn.Flatten(), nn.Linear(3072, n))"
    )
    source = Path("mine/train.py").read_text()
    source = source.replace("build_model(args.widths, num_classes)", "nets.network(num_classes)")
    Path("mine/train.py").write_text(source.replace("import flags\n", "import flags, nets\n"))
    flags = words("--recipe quick --batch-size 6 --device cpu --output run --data-dir", cifar)
    import_script("cifar_resnet", Path("mine")).main(flags)

    image = Image.new("RGB", (32, 32), "white")
    with pytest.raises(ValueError, match="--code"):
        vision_recipes.load("run")
    (prediction,) = vision_recipes.load("run", "cpu", code="mine").predict(image)
    saved = weights(Path("run/checkpoint-instance-0.pt"))
    expected = (saved["1.weight"].sum(1) + saved["1.bias"]).softmax(0)  # white is 1 everywhere
    assert prediction.probabilities == pytest.approx(sorted(expected.tolist())[::-1], abs=1e-4)
    assert "nets" not in sys.modules
