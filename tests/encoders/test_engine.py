"""The tuned execution. Each test that takes `device` also runs on a GPU, where there is one."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.conftest import random_weights
from tests.made_slides import textured
from tests.outputs import cosines
from wsipipe import UsageError, WsipipeError
from wsipipe.encoders import tuning
from wsipipe.encoders.backbone import Backbone, Preprocess
from wsipipe.encoders.catalog import encoder_recipe
from wsipipe.encoders.engine import Engine
from wsipipe.encoders.loading import load_backbone
from wsipipe.encoders.pipeline import Pipeline

PATCHES = np.stack([textured(256, 256, seed, (120 + 9 * seed, 90 + 5 * seed, 170)) for seed in range(11)])
CPU = torch.device("cpu")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


def tiny(tmp_path, name):
    return load_backbone(encoder_recipe(name), random_weights(tmp_path / "w.safetensors", name=name)["weights"])


def stub(forward):
    class Stub(nn.Module):
        def forward(self, images):
            return forward(images)

    return Backbone("stub", Preprocess(encoder_recipe("resnet50"), {}), Stub(), "")


def plain_features(backbone, patches):
    return backbone.network(backbone.preprocess(torch.from_numpy(patches))).numpy()


def tune(engine, patches, compile_model=False):
    engine.tune([patches], engine.backbone.plain_features(patches[:2]), 0, compile_model)


def run(engines, pieces, threads=2, compile_model=None):
    return list(Pipeline(engines, threads, 0, compile_model).encode(enumerate(pieces)))


@pytest.mark.parametrize("name", ["test_resnet", "test_efficientnet", "test_vit", "test_convnext"])
def test_tuned_features_match_plain_float32(tmp_path, name, device, caplog):
    caplog.set_level("DEBUG", "wsipipe")
    backbone = tiny(tmp_path, name)
    ((_, features),) = run([engine := Engine(backbone, device, "auto", 4)], [PATCHES])
    assert cosines(features, plain_features(backbone, PATCHES)).min() > 0.998
    assert engine.setting == str(tuning.candidate_settings(backbone.network, device, "auto")[0])
    assert "cannot run" not in caplog.text


@pytest.mark.gpu
def test_a_compiled_model_on_every_gpu_matches_plain_float32(tmp_path):
    backbone, devices = tiny(tmp_path, "test_vit"), range(torch.cuda.device_count())
    engines = [Engine(backbone, torch.device("cuda", index), "auto", 8) for index in devices]
    features = np.concatenate([part for _, part in run(engines, [PATCHES] * 40, compile_model=True)])
    assert "compiled" in engines[0].setting
    assert cosines(features, np.tile(plain_features(backbone, PATCHES), (40, 1))).min() > 0.998


def test_batches_have_one_shape_and_span_slides_of_any_patch_size(device):
    shapes = set()
    backbone = stub(lambda images: shapes.add(len(images)) or images.mean((2, 3)))
    pieces = [PATCHES[:3], PATCHES[:0], PATCHES[3:4, :230, :230], PATCHES[4:], PATCHES[:0]]
    results = run([Engine(backbone, device, "float32", 4) for _ in range(2)], pieces)
    assert shapes == {4}
    assert [(tag, len(features)) for tag, features in results] == list(enumerate([3, 0, 1, 7, 0]))
    for piece, (_, features) in zip(pieces, results, strict=True):
        if len(piece):
            np.testing.assert_allclose(features, plain_features(backbone, piece), atol=0.01)


NO_ENGINE = "FIND was unable to find an engine to execute this computation"
OUT_OF_MEMORY = [
    "CUDA error: out of memory",
    "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuDNN error: CUDNN_STATUS_NOT_INITIALIZED",
    NO_ENGINE,
]


@pytest.mark.usefixtures("any_cpu_has_bfloat16")
@pytest.mark.parametrize("message", [None, *OUT_OF_MEMORY])
def test_running_out_of_memory_halves_the_batch_and_keeps_the_precision(device, message):
    room = {"patches": 8}

    def forward(images):
        if len(images) > room["patches"]:
            raise RuntimeError(message) if message else torch.OutOfMemoryError
        return images.mean((2, 3))

    engine = Engine(backbone := stub(forward), device, "auto", 32)
    tune(engine, PATCHES)
    assert engine.batch_size == 8 and engine.setting != "float32"
    room["patches"] = 3  # another job takes memory during the run
    features = engine.encode([PATCHES])
    assert engine.batch_size == 2
    room["patches"] = 11
    np.testing.assert_allclose(features, plain_features(backbone, PATCHES), atol=0.01)
    room["patches"] = 0
    with pytest.raises(WsipipeError, match="even one patch"):
        engine.encode([PATCHES])


def in_half_precision(images):
    return torch.is_autocast_enabled(images.device.type)


@pytest.fixture
def any_cpu_has_bfloat16(monkeypatch):
    monkeypatch.setattr(tuning, "has_bfloat16", lambda _: True)


@pytest.mark.usefixtures("any_cpu_has_bfloat16")
def test_a_setting_that_changes_the_features_is_not_used(device, caplog):
    engine = Engine(stub(lambda x: x.mean((2, 3)) + 5 * in_half_precision(x)), device, "auto", 4)
    tune(engine, PATCHES)
    assert engine.setting == "float32"
    assert "stepping down" in caplog.text


@pytest.mark.usefixtures("any_cpu_has_bfloat16")
def test_a_patch_that_overflows_in_half_precision_is_computed_again(device):
    def forward(images):
        means = images.mean((2, 3))
        return means.masked_fill((means[:, :1] > 1) & in_half_precision(images), torch.inf)

    engine = Engine(backbone := stub(forward), device, "auto", 2)
    tune(engine, PATCHES[:2])
    assert engine.setting != "float32"
    np.testing.assert_allclose(engine.encode([PATCHES]), plain_features(backbone, PATCHES), atol=0.01)


@pytest.mark.usefixtures("any_cpu_has_bfloat16")
def test_a_precision_that_has_no_kernel_steps_down_with_the_whole_batch(device):
    def forward(images):
        if in_half_precision(images):
            raise RuntimeError(NO_ENGINE)
        return images.mean((2, 3))

    tune(engine := Engine(stub(forward), device, "auto", 4), PATCHES)
    assert (engine.setting, engine.batch_size) == ("float32", 4)


@pytest.mark.usefixtures("any_cpu_has_bfloat16")
def test_a_batch_that_shrinks_below_the_checked_patches_keeps_its_precision(device):
    def forward(images):
        if in_half_precision(images) and len(images) > 2:
            raise torch.OutOfMemoryError
        return images.mean((2, 3))

    run([engine := Engine(stub(forward), device, "auto", 8)], [PATCHES])
    assert engine.batch_size == 2 and engine.setting != "float32"


def test_int8_is_close_to_float32_and_only_for_convolutions(tmp_path):
    backbone = tiny(tmp_path, "test_resnet")
    ((_, features),) = run([Engine(backbone, CPU, "int8", 4)], [PATCHES])
    assert cosines(features, plain_features(backbone, PATCHES)).min() > 0.99
    with pytest.raises(UsageError, match="convolutional"):
        Engine(tiny(tmp_path, "test_vit"), CPU, "int8", 4)


def test_a_torch_without_the_fused_operators_runs_the_plain_network(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", None)
    backbone = tiny(tmp_path, "test_resnet")
    ((_, features),) = run([Engine(backbone, CPU, "auto", 4)], [PATCHES])
    assert cosines(features, plain_features(backbone, PATCHES)).min() > 0.998


def test_convolutions_never_run_in_tf32_and_the_callers_flags_come_back():
    seen = set()
    backbone = stub(lambda images: seen.add(torch.backends.cudnn.allow_tf32) or images.mean((2, 3)))
    run([Engine(backbone, CPU, "float32", 4)], [PATCHES])
    assert seen == {False} and torch.backends.cudnn.allow_tf32


def test_one_block_is_compiled_for_each_engine_and_never_again_after_running_out_of_memory(tmp_path, monkeypatch):
    graphs, is_full = [], False

    def backend(graph, _):
        def run_graph(*inputs):
            if is_full:
                raise torch.OutOfMemoryError
            return graph(*inputs)

        graphs.append(graph)
        return run_graph

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    backbone = tiny(tmp_path, "test_vit")
    # Each size needs a version of its own, as each GPU does, and torch would stop at 8.
    engines = [Engine(backbone, CPU, "float32", size) for size in range(2, 12)]
    for engine in engines:
        tune(engine, PATCHES, compile_model=True)
    assert len(graphs) == len(engines) and engines[-1].setting == "float32, compiled"
    is_full = True
    assert cosines(engines[-1].encode([PATCHES]), plain_features(backbone, PATCHES)).min() > 0.999
    assert len(graphs) == len(engines) and engines[-1].setting == "float32"
