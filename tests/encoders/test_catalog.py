import pytest
import safetensors.torch
import torch
from msgspec.structs import replace
from PIL import Image
from torchvision import transforms

from tests.conftest import random_weights
from tests.made_slides import textured
from wsipipe import UsageError, WsipipeError
from wsipipe.encoders.backbone import Preprocess
from wsipipe.encoders.catalog import ENCODERS, encoder_recipe
from wsipipe.encoders.loading import load_backbone
from wsipipe.encoders.timm_models import PooledNetwork, create_model

# Width, and the tokens that are left out of a mean, as each encoder's publishers give them
PUBLISHED = {
    "resnet50": (1024, None), "midnight": (3072, 1), "virchow": (2560, 1), "virchow2": (2560, 5),
    **dict.fromkeys(("h-optimus-0", "h-optimus-1", "uni2-h", "prov-gigapath"), (1536, None)),
    **dict.fromkeys(("uni", "kaiko-l14", "phikon-v2", "hibou-l"), (1024, None)), "conch": (512, None),
    **dict.fromkeys(("h0-mini", "kaiko-b16", "kaiko-b8", "phikon", "hibou-b"), (768, None)),
    **dict.fromkeys(("kaiko-s16", "kaiko-s8", "lunit-s16", "lunit-s8", "dinov2"), (384, None)),
}  # fmt: skip


@pytest.mark.parametrize("name", ENCODERS)
def test_each_row_has_its_shape_size_and_pooling(name):
    row, (width, prefix) = ENCODERS[name], PUBLISHED[name]
    with torch.device("meta"):
        model = create_model(row.recipe, None)
        pooled, images = PooledNetwork(model, row.recipe.pooling), torch.empty(2, 3, *[row.recipe.input_px] * 2)
        assert pooled(images).shape == (2, width) == (2, row.width)
    assert sum(weight.numel() for weight in model.parameters()) / 1e6 == pytest.approx(row.parameters_m, abs=0.6)
    if name not in ("resnet50", "conch"):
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


SIZES = {"hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 3, "initializer_range": 0.2}
PUBLISHED_AS = {
    "midnight": ("Dinov2", {"use_swiglu_ffn": True, "image_size": 518, "layerscale_value": 0.5}),
    "phikon": ("ViT", {"intermediate_size": 192}),
    "phikon-v2": ("Dinov2", {"patch_size": 16, "image_size": 224}),
    "hibou-b": ("Dinov2WithRegisters", {"use_swiglu_ffn": True, "patch_size": 14, "image_size": 224}),
}


@torch.no_grad()
@pytest.mark.parametrize("name", PUBLISHED_AS)
def test_a_checkpoint_of_transformers_maps_onto_timm(name, tmp_path):
    import transformers

    torch.manual_seed(0)
    kind, settings = PUBLISHED_AS[name]
    published = getattr(transformers, f"{kind}Model")(
        getattr(transformers, f"{kind}Config")(**SIZES, **settings)
    ).eval()
    for weight in published.parameters():
        weight += 0.05 * torch.randn_like(weight)
    published.save_pretrained(tmp_path)
    recipe = encoder_recipe(name)
    recipe = replace(recipe, timm_arguments=recipe.timm_arguments | {"embed_dim": 48, "depth": 2, "num_heads": 3})
    tokens = published(images := torch.randn(2, 3, 224, 224)).last_hidden_state
    expected = torch.cat([tokens[:, 0], tokens[:, 1:].mean(1)], 1) if name == "midnight" else tokens[:, 0]
    found = load_backbone(recipe, tmp_path / "model.safetensors").network(images)
    torch.testing.assert_close(found, expected, atol=2e-3, rtol=0)


@torch.no_grad()
def test_conchs_tower_is_taken_from_the_whole_model_and_pools_by_its_query(tmp_path):
    recipe = encoder_recipe("conch")
    recipe = replace(recipe, timm_arguments={"img_size": 64, "embed_dim": 24, "depth": 1, "num_heads": 2})
    tower = create_model(recipe, None)
    state = {name: torch.randn_like(tensor) / 4 for name, tensor in tower.state_dict().items()}
    others = {
        "visual.proj_contrast": torch.ones(2),
        "visual.attn_pool_caption.query": torch.ones(2),
        "text.x": torch.ones(2),
    }
    torch.save({f"visual.{name}": tensor for name, tensor in state.items()} | others, tmp_path / "w.bin")
    tower.load_state_dict(state)

    def norm(values, name):
        return torch.nn.functional.layer_norm(values, values.shape[-1:], state[f"{name}.weight"], state[f"{name}.bias"])

    images, pool = torch.randn(1, 3, 64, 64), "attn_pool_contrast"
    tokens, query = (
        norm(tower.trunk.forward_features(images)[0], f"{pool}.ln_k"),
        norm(state[f"{pool}.query"], f"{pool}.ln_q"),
    )
    parts = zip("qkv", (query, tokens, tokens), state[f"{pool}.attn.in_proj_bias"].chunk(3), strict=True)
    q, k, v = (
        (values @ state[f"{pool}.attn.{part}_proj_weight"].T + bias).view(-1, 8, 64) for part, values, bias in parts
    )
    attended = ((q * k).sum(2, keepdim=True).div(8).softmax(0) * v).sum(0).flatten()
    expected = norm(
        state[f"{pool}.attn.out_proj.weight"] @ attended + state[f"{pool}.attn.out_proj.bias"], "ln_contrast"
    )
    torch.testing.assert_close(
        load_backbone(recipe, tmp_path / "w.bin").network(images)[0], expected, atol=1e-4, rtol=0
    )
