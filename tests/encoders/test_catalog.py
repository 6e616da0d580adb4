from pathlib import Path
from unittest.mock import MagicMock

import huggingface_hub
import pytest
import safetensors.torch
import torch
from msgspec.structs import replace
from PIL import Image
from torchvision import transforms

from tests.conftest import random_weights
from tests.made_slides import textured
from wsipipe import UsageError, WsipipeError
from wsipipe.encoders.backbone import PooledNetwork, Preprocess, create_model, load_backbone
from wsipipe.encoders.catalog import ENCODERS, encoder_recipe
from wsipipe.encoders.weights import fetch_weights

# Width, and the tokens that are left out of a mean, as each encoder's publishers give them
PUBLISHED = {
    "resnet50": (1024, None), "midnight": (3072, 1), "virchow": (2560, 1), "virchow2": (2560, 5),
    **dict.fromkeys(("h-optimus-0", "h-optimus-1", "uni2-h", "prov-gigapath"), (1536, None)),
    **dict.fromkeys(("uni", "kaiko-l14"), (1024, None)),
    **dict.fromkeys(("h0-mini", "kaiko-b16", "kaiko-b8"), (768, None)),
    **dict.fromkeys(("kaiko-s16", "kaiko-s8", "lunit-s16", "lunit-s8", "dinov2"), (384, None)),
}  # fmt: skip


@pytest.mark.parametrize("name", ENCODERS)
def test_each_row_has_its_shape_size_and_pooling(name):
    row, (width, prefix) = ENCODERS[name], PUBLISHED[name]
    with torch.device("meta"):
        model = create_model(row.recipe, None)
        pooled, images = PooledNetwork(model, row.recipe.pooling), torch.empty(2, 3, 224, 224)
        assert pooled(images).shape == (2, width) == (2, row.width)
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(row.parameters_m, abs=0.6)
    if name != "resnet50":
        tokens = torch.randn(2, 20, 8)
        model.forward_features = lambda _: tokens
        expected = torch.cat([tokens[:, 0], tokens[:, prefix:].mean(1)], 1) if prefix else tokens[:, 0]
        torch.testing.assert_close(pooled(images), expected)


@pytest.mark.parametrize(
    ("name", "side", "steps"),
    [
        ("resnet50", 256, [transforms.Resize(224)]),
        ("virchow", 300, [transforms.Resize(224, Image.BICUBIC)]),
        ("prov-gigapath", 258, [transforms.Resize(256, Image.BICUBIC), transforms.CenterCrop(224)]),
        ("h-optimus-0", 224, []),
    ],
)
def test_preprocessing_equals_torchvisions(name, side, steps):
    recipe, patch = encoder_recipe(name), textured(side, side)
    expected = transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(recipe.mean, recipe.std)])
    found = Preprocess(recipe, {})(torch.from_numpy(patch)[None])[0]
    torch.testing.assert_close(found, expected(Image.fromarray(patch)), atol=0.04, rtol=0)


@torch.no_grad()
@pytest.mark.parametrize("source", ["tiny SwiGLU", "facebook/dinov2-small"])
def test_midnights_layout_maps_onto_timm(source, tmp_path):
    import transformers

    if source == "tiny SwiGLU":
        torch.manual_seed(0)
        sizes = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.2}
        config = transformers.Dinov2Config(**sizes, use_swiglu_ffn=True, image_size=518, layerscale_value=0.5)
        transformers.Dinov2Model(config).save_pretrained(folder := tmp_path)
        timm_name, arguments = "vit_giant_patch14_dinov2", {"embed_dim": 48, "depth": 2, "num_heads": 3}
    else:
        try:
            folder = Path(huggingface_hub.hf_hub_download(source, "model.safetensors")).parent
            huggingface_hub.hf_hub_download(source, "config.json")
        except OSError:
            pytest.skip(f"{source} cannot be downloaded")
        timm_name, arguments = "vit_small_patch14_dinov2", {}
    recipe = replace(encoder_recipe("midnight"), timm_name=timm_name, timm_arguments={"img_size": 224, **arguments})
    model = create_model(recipe, safetensors.torch.load_file(folder / "model.safetensors"))
    images = torch.randn(2, 3, 224, 224)
    tokens = transformers.Dinov2Model.from_pretrained(folder)(images).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1)
    torch.testing.assert_close(PooledNetwork(model, recipe.pooling)(images), expected, atol=2e-3, rtol=0)


def test_a_gated_encoder_says_how_to_get_access(monkeypatch):
    def refuse(*_):
        raise huggingface_hub.errors.GatedRepoError("401", response=MagicMock())

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", refuse)
    with pytest.raises(WsipipeError, match=r"Ask for access at https://huggingface.co/MahmoodLab/UNI.*HF_TOKEN"):
        fetch_weights(encoder_recipe("uni"))


def test_an_offline_node_is_told_to_fetch_ahead(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(WsipipeError, match="wsipipe encoders --fetch test_vit"):
        fetch_weights(replace(encoder_recipe("test_vit"), hub_repo="nobody/nothing"))


def test_weights_must_fit_and_are_known_in_any_file_format(tmp_path):
    recipe, path = encoder_recipe("test_resnet"), random_weights(tmp_path / "a.safetensors")["weights"]
    torch.save(safetensors.torch.load_file(path), tmp_path / "a.pth")
    other = random_weights(tmp_path / "b.safetensors", seed=1)["weights"]
    first, second, third = (load_backbone(recipe, file).weights_digest for file in (path, tmp_path / "a.pth", other))
    assert first == second != third
    with pytest.raises(WsipipeError, match="does not fit the encoder test_vit"):
        load_backbone(encoder_recipe("test_vit"), path)
    with pytest.raises(UsageError, match="wsipipe encoders"):
        load_backbone(encoder_recipe("resnet_fifty"), path)
