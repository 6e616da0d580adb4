import numpy as np
import pytest
import torch
from torch import nn

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import section, write_slide


class Colours(nn.Module):
    def __init__(self, pool=torch.mean):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.dropout, self.pool = nn.Conv2d(3, 8, 1), nn.Dropout(0.5), pool

    def forward(self, images):
        return self.pool(self.dropout(self.layer(images)), (2, 3))


def test_a_module_goes_from_slides_to_heatmaps_and_is_left_as_it_was(study):
    module = Colours()
    own = wsipipe.CustomEncoder(module, input_px=256, mean=(0, 0, 0), std=(1, 1, 1))
    outcome = wsipipe.extract(encoder=own, precision="float32")
    assert module.training and module.layer.weight.requires_grad
    bag = wsipipe.open_features("Colours")["s01"]
    patches = wsipipe.open_slide("slides/s01.svs").read_patches(bag.coords, 256)
    expected = patches.mean((1, 2)) / 255 @ module.layer.weight.detach().numpy()[..., 0, 0].T
    np.testing.assert_allclose(bag.features, expected + module.layer.bias.detach().numpy(), atol=2e-3)
    np.testing.assert_array_equal(wsipipe.load_encoder(own, precision="float32")(patches), bag.features)
    assert len(wsipipe.extract(encoder=own, precision="float32").reused) == 12

    wsipipe.train(features=outcome.path.name, name="own", **QUICK_TRAINING)
    assert wsipipe.predict("slides/s01.svs", model="own").done == ["s01"]  # its features are stored
    write_slide(new := study.slides / "new.svs", section(seed=40))
    with pytest.raises(wsipipe.WsipipeError, match=r"your own Colours.*encoder="):
        wsipipe.predict(new, model="own")
    for other in (module, wsipipe.CustomEncoder(Colours(torch.amax), input_px=256, mean=(0, 0, 0), std=(1, 1, 1))):
        with pytest.raises(wsipipe.WsipipeError, match="as it was"):
            wsipipe.predict(new, model="own", encoder=other)
    assert wsipipe.heatmap(new, model="own", encoder=own, picture_px=400).done == ["new"]


def test_other_code_on_the_same_weights_gets_its_own_features(study):
    first, second = (wsipipe.extract(encoder=Colours(pool)) for pool in (torch.mean, torch.amax))
    assert first.path != second.path and len(second.done) == 12


@pytest.mark.parametrize(
    ("given", "message"),
    [(nn.Conv2d(3, 4, 1), r"gave \[2, 4, 224, 224\]"), (nn.Linear(3, 3), "but raised"), (len, "nn.Module")],
)
def test_a_module_that_gives_no_features_is_told_the_contract(given, message):
    with pytest.raises(wsipipe.UsageError, match=message):
        wsipipe.load_encoder(given)


class Flattening(nn.Module):
    """Its layers and its forward method are given apart."""

    def __init__(self, forward, has_norm):
        super().__init__()
        torch.manual_seed(0)
        norm = nn.BatchNorm2d(4) if has_norm else nn.Identity()
        self.maps = nn.Sequential(nn.Conv2d(3, 4, 3), norm, nn.ReLU(), nn.Conv2d(4, 4, 7, 7))
        self.head, self.run = nn.Linear(16, 8), forward

    def forward(self, images):
        return self.run(self, images)


HABITS = {
    "view": lambda net, images: net.head(net.maps(images).view(images.size(0), -1)),
    "view of the images": lambda net, images: net.head(images.view(images.size(0), -1)[:, ::48]),
    "view after contiguous": lambda net, images: net.head(net.maps(images.contiguous()).view(-1, 16)),
    "squeeze": lambda net, images: net.maps(images).mean((2, 3), keepdim=True).squeeze(),
    "in place": lambda net, images: net.maps(images.mul_(-2)).flatten(1),
}
PATCHES = np.random.default_rng(0).integers(0, 255, (3, 16, 16, 3), np.uint8)


def small(module):
    return wsipipe.CustomEncoder(module, input_px=16, mean=(0, 0, 0), std=(1, 1, 1))


@torch.no_grad()
def own_output(module):
    return module.eval()(torch.from_numpy(PATCHES).permute(0, 3, 1, 2).contiguous() / 255).numpy()


@pytest.mark.parametrize(("has_norm", "batch_size"), [(False, 4), (True, 4), (True, 1)])
@pytest.mark.parametrize("habit", HABITS)
def test_any_module_that_keeps_the_contract_gives_its_own_output(habit, has_norm, batch_size, caplog):
    module = Flattening(HABITS[habit], has_norm)
    encoder = wsipipe.load_encoder(small(module), batch_size=batch_size)
    np.testing.assert_allclose(encoder(PATCHES), own_output(module), atol=0.02)
    assert encoder.width == own_output(module).shape[1] and "WARNING" not in caplog.text


def test_a_network_that_calls_view_can_be_quantised():
    module = Flattening(HABITS["view"], has_norm=True)
    found = wsipipe.load_encoder(small(module), precision="int8")(PATCHES)
    np.testing.assert_allclose(found, own_output(module), atol=0.02)


def scaled(factor):
    return small(Colours(lambda maps, axes: factor * maps.mean(axes)))


@pytest.mark.parametrize("factor", [1e-5, 1e-8, 1e-30])
def test_a_module_whose_features_float16_would_round_away_is_refused_at_once(study, factor):
    for call in (wsipipe.load_encoder, wsipipe.extract):
        with pytest.raises(wsipipe.UsageError, match=r"Colours gives features up to .*e-.*float16.*scale its output"):
            call(encoder=scaled(factor))


def test_small_features_that_float16_holds_are_kept():
    own = scaled(0.01)
    np.testing.assert_allclose(wsipipe.load_encoder(own, precision="float32")(PATCHES), own_output(own.module), 2e-3)


@pytest.mark.parametrize(("factor", "fate"), [(1e-8, "rounded away"), (1e8, "not finite")])
def test_features_that_float16_cannot_hold_only_on_real_patches_are_never_stored(here, factor, fate):
    def pool(maps, axes):
        is_noise = maps.diff().abs().mean((1, 2, 3))[:, None] > 0.08
        return maps.mean(axes) * torch.where(is_noise, 1, factor)

    own = wsipipe.CustomEncoder(Colours(pool), input_px=256, mean=(0, 0, 0), std=(1, 1, 1))
    wsipipe.tile(write_slide(here / "a.svs", section()))
    outcome = wsipipe.extract(encoder=own, precision="float32")
    assert fate in outcome.failed["a"] and not list(outcome.path.glob("*.h5"))
    with pytest.raises(wsipipe.WsipipeError, match=f"float16 cannot hold.*{fate}"):
        wsipipe.load_encoder(own, precision="float32")(np.full((2, 8, 8, 3), 200, np.uint8))
