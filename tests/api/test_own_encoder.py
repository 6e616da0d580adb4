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
