"""The installed commands must not rebuild an edited copy's model or input with their own code."""

import json
from pathlib import Path

import pytest

import vision_recipes
from tools.cli import main

from support import refusal, words
from support.edits import edited_copy

STRIDE = """--- train.py
-    return build_arch(args, num_classes)
+    model = build_arch(args, num_classes)
+    model.features[0].stride = (1, 1)
+    return model
"""
GREY = """--- train.py
-    return v2.Compose([resize, v2.CenterCrop(size), v2.PILToTensor()])
+    return v2.Compose([resize, v2.CenterCrop(size), v2.Grayscale(3), v2.PILToTensor()])
"""
JOB = "--arch squeezenet1_1 --image-size 32 --lr 0.001 --max-steps 1 -j 0 --device cpu"


@pytest.mark.parametrize(
    ("edit", "cause"),
    [(STRIDE, "create_model"), (GREY, "validation_transform")],
    ids=["stride", "transform"],
)
def test_a_run_of_an_edited_copy_is_refused(edit, cause, folder, capsys):
    photo = folder / "val/ant/extra.jpg"
    with edited_copy("imagenet_elastic", edit) as script:
        script()(words(folder, JOB, "--output run"))
        capsys.readouterr()
        script("predict.py")(words("run", photo, "--device cpu"))  # its own scripts take it
        assert json.loads(capsys.readouterr().out)["path"] == str(photo)

    for size in (None, 32, 48):  # no flag, the run's own value, and another
        flag = f"--image-size {size}" if size else ""
        for command, argument in ("evaluate", folder), ("predict", photo), ("export", "m.onnx"):
            assert cause in refusal(capsys, main, words(command, "run", argument, flag))
        with pytest.raises(ValueError, match=cause):
            vision_recipes.load("run", image_size=size)
    assert sorted(path.name for path in Path().iterdir()) == ["project", "run"]
