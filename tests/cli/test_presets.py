"""`warmpix preset` prints what gives a model's own input through the service."""

import json

import pytest
from fastapi.testclient import TestClient

from tests.support.images import assert_same, jpeg, reference_image
from tests.support.server import pixels
from warmpix.cli import main
from warmpix.service.app import create_app
from warmpix.settings import ServiceSettings

timm, transformers = map(pytest.importorskip, ("timm", "transformers"))


def test_presets_give_the_libraries_tensors(open_engine, tmp_path, capsys):
    clip, data = transformers.CLIPImageProcessor(), jpeg(0, 300, 260)
    clip.save_pretrained(tmp_path / "clip")
    assert (
        main(
            [
                "preset",
                str(tmp_path / "clip"),
                "small=hf_hub:timm/resnet18.a1_in1k",
                "vit_tiny_patch16_224",
            ]
        )
        == 0
    )
    (path := tmp_path / "presets.json").write_text(capsys.readouterr().out)
    assert list(json.loads(path.read_text())) == ["clip", "small", "vit_tiny_patch16_224"]
    image = reference_image(data)
    expected = {"clip": clip(image, return_tensors="pt")["pixel_values"][0]}
    for name, model in [("small", "resnet18.a1_in1k"), ("vit_tiny_patch16_224",) * 2]:
        config = timm.data.resolve_model_data_config(timm.create_model(model))
        expected[name] = timm.data.create_transform(**config)(image)
    with TestClient(create_app(open_engine("cpu"), ServiceSettings.load(presets=path))) as http:
        for name, tensor in expected.items():
            assert_same(
                pixels(http.post(f"/v1/decode?preset={name}", content=data)), tensor.numpy()
            )


def test_what_has_no_preset_is_refused_and_nothing_is_printed(tmp_path, capsys):
    transformers.DINOv3ViTImageProcessor().save_pretrained(tmp_path / "dino")
    transformers.Idefics3ImageProcessor().save_pretrained(tmp_path / "tiled")
    for model, words in {
        str(tmp_path / "tiled"): "more than one transform",
        str(tmp_path / "dino"): "more than one transform",
        str(tmp_path): "transformers says",
        "timm/resnet18.no_such_tag": "Invalid pretrained tag",
        "resnet18": "is taken",
        "a b=resnet18": "letters, digits",
    }.items():
        assert main(["preset", "resnet18", model]) == 1
        printed, said = capsys.readouterr()
        assert (printed, words in said) == ("", True), said
