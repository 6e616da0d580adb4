"""Checkpoints as training scripts save them."""

import argparse
import os
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch

from wsipipe import WsipipeError
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.encoders.checkpoints import read_tensors
from wsipipe.encoders.loading import load_backbone


class Settings(dict):
    """As Lightning's AttributeDict."""


class Payload:
    def __reduce__(self):
        return os.mkdir, ("was-run",)


def network(seed, name="test_vit", **arguments):
    torch.manual_seed(seed)
    return timm.create_model(name, num_classes=0, **arguments).eval()


def named(prefix, module):
    return {prefix + name: tensor for name, tensor in module.state_dict().items()}


def load(checkpoint, name="test_vit"):
    torch.save(checkpoint, "saved.ckpt")
    return load_backbone(encoder_recipe(name), Path("saved.ckpt"))


HEAD = torch.nn.Linear(4, 4)
OPTIMISER = {"state": {0: {"exp_avg": torch.ones(3)}}, "param_groups": [{"lr": np.float64(0.1)}]}
CHECKPOINTS = {
    "Lightning": lambda wanted, other: {
        "epoch": 3,
        "state_dict": named("model.encoder.", wanted) | named("model.classifier.", HEAD),
        "optimizer_states": [OPTIMISER],
        "hyper_parameters": Settings(data=Path("slides"), weights=np.ones(3), kinds={"a"}, loss=torch.nn.MSELoss()),
        "callbacks": {"ModelCheckpoint": {"best_model_score": torch.tensor(0.3)}},
    },
    "DINO": lambda wanted, other: {
        "student": named("module.backbone.", other) | named("module.head.", HEAD),
        "teacher": named("backbone.", wanted) | named("head.", HEAD),
        "optimizer": OPTIMISER,
        "args": argparse.Namespace(arch="vit_small"),
        "dino_loss": {"center": torch.zeros(1, 4)},
    },
    "a projector for a head": lambda wanted, other: {
        "model": named("_orig_mod.", wanted) | named("_orig_mod.head.0.", HEAD)
    },
    "timm's training": lambda wanted, other: {"state_dict": named("", wanted), "state_dict_ema": named("", other)},
    "hostile": lambda wanted, other: {"state_dict": named("", wanted), "extra": Payload()},
}
BEFORE_ZIP = {"_use_new_zipfile_serialization": False}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_the_encoder_is_found_and_nothing_is_run(here, kind):
    wanted, images = network(0), torch.randn(2, 3, 160, 160)
    backbone = load(CHECKPOINTS[kind](wanted, network(1)))
    torch.testing.assert_close(backbone.network(images), wanted(images))
    assert not Path("was-run").exists()
    if "head" not in kind:
        assert backbone.weights_digest == load(wanted.state_dict()).weights_digest


def test_dinov2s_teacher_with_chunks_registers_and_a_size_of_its_own(here):
    shape = {"img_size": 56, "patch_size": 14, "reg_tokens": 4, "no_embed_class": True, "init_values": 0.5}
    wanted = network(0, **shape, mlp_layer=timm.layers.SwiGLUPacked, act_layer="silu", mlp_ratio=5.5)
    state = {"mask_token": torch.zeros(1, 64)}
    for name, tensor in wanted.state_dict().items():
        if name.startswith("blocks."):
            name = name.replace("blocks.", f"blocks.{int(name.split('.')[1]) // 3}.")
        state[name.replace("fc1", "w12").replace("fc2", "w3").replace("reg_token", "register_tokens")] = tensor
    class_position = torch.randn(1, 1, 64)
    state["pos_embed"] = torch.cat([class_position, state["pos_embed"]], 1)
    state["cls_token"] = state["cls_token"] - class_position
    backbone = load(
        {"teacher": {f"backbone.{name}": tensor for name, tensor in state.items()} | named("dino_head.", HEAD)}
    )
    images = torch.randn(2, 3, 56, 56)
    assert backbone.preprocess.input_px == 56
    torch.testing.assert_close(backbone.network(images), wanted(images), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (lambda: {"state_dict": named("left.", network(0)) | named("right.", network(1))}, "left, state_dict.right"),
        (lambda: {"state_dict": named("model.", HEAD)}, "does not fit the encoder test_vit"),
        (lambda: {"teacher": dict(list(named("backbone.", network(0)).items())[:-1])}, "does not fit.*norm.bias"),
        (lambda: network(0), "not a state dict"),
    ],
)
def test_what_cannot_be_used_is_named(here, checkpoint, message):
    with pytest.raises(WsipipeError, match=f"saved.ckpt.*{message}"):
        load(checkpoint())


@pytest.mark.parametrize("saving", [{}, BEFORE_ZIP], ids=["zip", "old"])
@pytest.mark.parametrize("kept_bytes", [5000, -100])
def test_a_file_that_is_cut_short_says_so(here, saving, kept_bytes):
    torch.save(CHECKPOINTS["Lightning"](network(0), None), path := Path("w.pt"), **saving)
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(WsipipeError, match=r"w\.pt is cut short"):
        load_backbone(encoder_recipe("test_vit"), path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("kind", ["Lightning", "hostile"])
def test_the_format_before_zip_gives_the_same_tensors_and_runs_nothing(here, kind, protocol):
    torch.save(CHECKPOINTS[kind](HEAD, None), path := Path("old.ckpt"), pickle_protocol=protocol, **BEFORE_ZIP)
    prefix = {"Lightning": "state_dict.model.encoder.", "hostile": "state_dict."}[kind]
    tensors = read_tensors(path)
    assert all(tensors[name].equal(tensor) for name, tensor in named(prefix, HEAD).items())
    assert list(Path().iterdir()) == [path]


@pytest.mark.parametrize("place", range(5))
def test_no_part_of_the_old_format_runs_code(here, place):
    parts = [torch.serialization.MAGIC_NUMBER, torch.serialization.PROTOCOL_VERSION, {}, {}, []]
    parts[place] = Payload()
    Path("w.pt").write_bytes(b"".join(pickle.dumps(part, 2) for part in parts))
    with pytest.raises(WsipipeError):
        read_tensors(Path("w.pt"))
    assert not Path("was-run").exists()


def test_a_sound_file_is_never_called_damaged(here):
    safetensors.torch.save_file(HEAD.state_dict(), "safe.bin")
    torch.testing.assert_close(read_tensors(Path("safe.bin")), HEAD.state_dict())
    with zipfile.ZipFile("script.pt", "w") as archive:
        archive.writestr("script/constants.pkl", pickle.dumps(Payload()))
    for name, cause in (("script.pt", "TorchScript"), (".", "cannot be read")):
        with pytest.raises(WsipipeError, match=cause):
            read_tensors(Path(name))
