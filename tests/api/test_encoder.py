import numpy as np
import pytest
import torch

import wsipipe
from tests.outputs import cosines
from wsipipe.encoders.engine import Engine


def test_an_encoder_gives_what_extract_stored_and_is_tuned_once(study, encoder, monkeypatch):
    tune, calls = Engine.tune, []
    monkeypatch.setattr(Engine, "tune", lambda *arguments: calls.append(tune(*arguments)))
    bag, loaded = wsipipe.open_features()["s01"], wsipipe.load_encoder(**encoder)
    with wsipipe.open_slide("slides/s01.svs") as slide:
        patches = slide.read_patches(bag.coords, bag.patch_size_level0, 256)
    features = loaded(patches)
    assert (features.dtype, features.shape) == (np.float16, bag.features.shape)
    assert cosines(features, bag.features).min() > 0.9999
    np.testing.assert_array_equal(loaded(torch.from_numpy(patches[:1])), features[:1])
    assert len(calls) == 1


@pytest.mark.parametrize("shape", [(0, 64, 64, 3), (5, 100, 160, 3), (2, 300, 200, 3)])
def test_any_number_of_patches_of_any_size(encoder, shape):
    loaded = wsipipe.load_encoder(**encoder)
    assert loaded(np.full(shape, 200, np.uint8)).shape == (shape[0], loaded.width)


@pytest.mark.parametrize("patches", [np.zeros((2, 64, 64, 3)), np.zeros((2, 3, 64, 64), np.uint8)])
def test_floats_and_channels_first_are_refused(encoder, patches):
    with pytest.raises(wsipipe.UsageError, match=r"uint8 RGB patches \[N, H, W, 3\]"):
        wsipipe.load_encoder(**encoder)(patches)
