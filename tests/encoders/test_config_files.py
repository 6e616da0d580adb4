"""Features and models belong to an encoder's config files as they do to its weights."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import wsipipe
from tests.conftest import random_weights
from tests.made_slides import section, write_slide
from tests.outputs import arrays
from wsipipe.encoders import loading, transformers_models
from wsipipe.workspace import hashes

OWN = {"encoder": "hf:me/mine", "weights": "mine/model.safetensors"}
CHANGES = {
    "colours": ("preprocessor_config.json", {"image_mean": [0.7, 0.55, 0.7], "image_std": [0.2, 0.2, 0.15]}),
    "layers": ("config.json", {"layer_norm_eps": 0.5}),
    "nested": ("processor_config.json", {"image_processor": {"size": 32, "do_normalize": False}}),
}
DIFFERS = "config.json.*differs from the one that the model was made with"


def edit(name, changes):
    path = Path("mine", name)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes, indent=1))


def features(outcome):
    return arrays(outcome.path / "a.h5")["features"]


@pytest.fixture
def own_model(here):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.ViTModel(transformers.ViTConfig(**sizes, intermediate_size=8)).save_pretrained("mine")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained("mine")


@pytest.fixture
def one_slide(here):
    wsipipe.tile(write_slide(here / "a.svs", section(700, 700)))


def extract(monkeypatch, *, recording_config, **options):
    """Stored features may or may not say which config they came from."""
    with monkeypatch.context() as patched:
        for module in () if recording_config else (hashes, transformers_models):
            patched.setattr(module, "with_config", lambda digest, _: digest)
        return wsipipe.extract(**OWN, **options)


@pytest.mark.usefixtures("own_model", "one_slide")
@pytest.mark.parametrize("recording_config", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_config_gets_features_of_its_own(monkeypatch, change, recording_config):
    first = extract(monkeypatch, recording_config=recording_config, precision="float32")
    shutil.copytree("mine", "as-it-was")
    edit(*CHANGES[change])
    second = wsipipe.extract(**OWN, precision="float32")
    patches = wsipipe.open_slide("a.svs").read_patches(arrays(second.path / "a.h5")["coords"], 256)
    np.testing.assert_allclose(features(second), wsipipe.load_encoder(**OWN, precision="float32")(patches), atol=2e-3)
    assert np.abs(features(second) - features(first)).max() > 0.05
    restored = wsipipe.extract(encoder=OWN["encoder"], weights="as-it-was/model.safetensors", precision="float32")
    assert (restored.path, restored.reused) == (first.path, ["a"])


@pytest.mark.usefixtures("own_model", "one_slide")
@pytest.mark.parametrize("recording_config", [True, False])
def test_a_config_that_says_the_same_keeps_its_features(monkeypatch, recording_config):
    first = extract(monkeypatch, recording_config=recording_config)
    edit("config.json", {"transformers_version": "9.9", "id2label": {"0": "tumour"}})
    assert wsipipe.extract(**OWN).reused == ["a"]
    monkeypatch.delattr(loading, "load_backbone")
    assert wsipipe.extract(**OWN).path == first.path
    Path("wsipipe.toml").write_text("[extract]\n" + "".join(f'{key} = "{value}"\n' for key, value in OWN.items()))
    assert list(wsipipe.open_features(config="wsipipe.toml")) == ["a"]


@pytest.mark.usefixtures("own_model")
@pytest.mark.parametrize("recording_config", [True, False])
def test_a_model_scores_new_slides_only_with_its_own_config(study, monkeypatch, recording_config):
    folder = extract(monkeypatch, recording_config=recording_config).path
    wsipipe.train(features=folder.name, model="linear", folds=2)
    first, second = (write_slide(Path(f"new{seed}.svs"), section(700, 700, seed)) for seed in (40, 41))
    assert wsipipe.predict(first, model="linear", weights=OWN["weights"]).done == ["new40"]
    edit(*CHANGES["colours"])
    with pytest.raises(wsipipe.WsipipeError, match=DIFFERS):
        wsipipe.predict(second, model="linear", weights=OWN["weights"])
    assert wsipipe.predict("slides/s01.svs", model="linear").done == ["s01"]


@pytest.mark.usefixtures("one_slide")
def test_timms_folder_has_a_config_too():
    Path("mine").mkdir()
    options, found = random_weights(Path("mine/model.safetensors")) | {"encoder": "local-dir:mine"}, []
    for mean in (0.5, 0.1):
        stated = {"input_size": [3, 32, 32], "mean": [mean] * 3, "std": [0.5] * 3, "classifier": "fc"}
        edit("config.json", {"architecture": "test_resnet", "pretrained_cfg": stated})
        found.append(features(wsipipe.extract(**options)))
    assert not np.allclose(*found, atol=0.01)
