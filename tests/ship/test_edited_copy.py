"""The installed commands must not rebuild an edited copy's model or input with their own code."""

import json
from pathlib import Path

import pytest

import vision_recipes
from vision_recipes.cli import main

from support import refusal, words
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
def test_a_run_of_an_edited_copy_is_refused(example, seam, flags_of, folder, capsys):
    photo = folder / "val/ant/extra.jpg"
    with edited_copy(example, EDITS[example, seam]) as script:
        run = script()(words(*flags_of(example), "--max-steps 1 --output run"))
        capsys.readouterr()
        script("predict.py")(words("run", photo, "--device cpu"))  # its own scripts take it
        assert json.loads(capsys.readouterr().out)["path"] == str(photo)

    for size in (None, run["flags"]["image_size"], 48):
        flag = f"--image-size {size}" if size else ""
        for command, argument in ("evaluate", folder), ("predict", photo), ("export", "m.onnx"):
            assert seam in refusal(capsys, main, words(command, "run", argument, flag))
        with pytest.raises(ValueError, match=seam):
            vision_recipes.load("run", image_size=size)
    assert not [*Path().glob("m.*"), *Path().glob("runs/**/result.json")]
