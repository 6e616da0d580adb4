"""`hf:OWNER/NAME`, against transformers' own output."""

import json

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import wsipipe
from tests.made_slides import textured
from tests.outputs import cosines
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.encoders.loading import load_backbone

SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48, "image_size": 64}
STATISTICS = {"image_mean": [0.6, 0.4, 0.5], "image_std": [0.2, 0.3, 0.25]}


def class_token(output):
    return output.last_hidden_state[:, 0]


def pooled(output):
    return output.pooler_output.flatten(1)


# By kind: the saved model, its tower of images, and the features that it should give
KINDS = {
    "classifier": (lambda: transformers.ViTForImageClassification(transformers.ViTConfig(**SIZES)), "vit", class_token),
    "images and text": (
        lambda: transformers.CLIPModel(
            transformers.CLIPConfig(vision_config=SIZES, text_config=SIZES | {"vocab_size": 9})
        ),
        "vision_model",
        class_token,
    ),
    "no class token": (lambda: transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**SIZES)), "", pooled),
    "convolutional": (
        lambda: transformers.ResNetModel(
            transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
        ),
        "",
        pooled,
    ),
}


def saved(model, folder):
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 64, "width": 64}, **STATISTICS).save_pretrained(folder)
    return folder / "model.safetensors"


@torch.no_grad()
def own_features(tower, processor, patches, pooling):
    inputs = processor(list(patches), do_resize=False, do_center_crop=False, return_tensors="pt")
    return pooling(tower.eval()(**inputs)).numpy()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_model_gives_its_own_features(tmp_path, kind, capfd):
    build, tower, pooling = KINDS[kind]
    torch.manual_seed(0)
    weights, patches = saved(model := build(), tmp_path), np.stack([textured(64, 64, seed) for seed in range(3)])
    capfd.readouterr()
    found = wsipipe.load_encoder("hf:made/up", weights=weights, precision="float32")(patches)
    assert capfd.readouterr() == ("", "")
    processor = transformers.AutoImageProcessor.from_pretrained(tmp_path)
    np.testing.assert_allclose(found, own_features(model.get_submodule(tower), processor, patches, pooling), atol=5e-3)


def test_real_weights_through_extract_with_their_revision(study):
    repo = "facebook/dinov2-small"
    try:
        revision = huggingface_hub.hf_hub_download(repo, "model.safetensors").split("/")[-2]
    except OSError:
        pytest.skip(f"{repo} cannot be downloaded")
    wsipipe.tile("slides/s01.svs", size=224, workspace="other")
    folder = wsipipe.extract(encoder=f"hf:{repo}", workspace="other").path
    bag = wsipipe.open_features(workspace="other")["s01"]
    patches = wsipipe.open_slide("slides/s01.svs").read_patches(bag.coords[:4], 224)
    model, processor = (
        kind.from_pretrained(repo) for kind in (transformers.AutoModel, transformers.AutoImageProcessor)
    )
    assert cosines(bag.features[:4], own_features(model, processor, patches, class_token)).min() > 0.995
    assert revision.encode() in (folder / "s01.h5").read_bytes()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("made/up", {"auto_map": {"AutoModel": "code.Model"}}, "needs remote code.*never runs.*in Python"),
        ("histai/hibou-b", {"auto_map": {"AutoModel": "code.Model"}}, "needs remote code.*--encoder hibou-b"),
        ("made/up", {"_attn_implementation": "made/kernel"}, "needs remote code"),
        ("made/up", {"quantization_config": {"quant_method": "fp8"}}, "quantised.*run code"),
        ("made/up", {"model_type": "bert"}, "no vision model"),
        ("made/up", {"model_type": "unheard-of"}, "no vision model"),
        ("made/up", {"num_hidden_layers": 3}, "does not fit.*lacks"),
        ("made/up", {"intermediate_size": 8}, "does not fit"),
        ("nameless", {}, "hf:OWNER/NAME"),
    ],
)
def test_what_cannot_be_built_is_refused(tmp_path, name, changes, message):
    weights, config = saved(KINDS["classifier"][0](), tmp_path), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | changes))
    with pytest.raises(wsipipe.WsipipeError, match=message):
        wsipipe.load_encoder(f"hf:{name}", weights=weights)


@pytest.mark.parametrize("kind", ["classifier", "images and text"])
def test_no_kernel_is_downloaded_even_if_the_config_asks_for_flash_attention(tmp_path, monkeypatch, kind):
    weights, config = saved(KINDS[kind][0](), tmp_path), tmp_path / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"attn_implementation": "flash_attention_2"}))
    for name in ("kernelize", "lazy_import_flash_attention"):
        monkeypatch.setattr(transformers.modeling_utils, name, pytest.fail, raising=False)
    model = load_backbone(encoder_recipe("hf:made/up"), weights).network.model
    assert not model.use_kernels and model.config._attn_implementation == "sdpa"
