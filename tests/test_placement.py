"""Every command and model on stand-in GPUs, which refuse a tensor that lies on the wrong device."""

import gc

import numpy as np
import pytest
import torch

import wsipipe
from tests.conftest import random_weights
from tests.made_bags import SMALL, VARIANTS, fit_first, lesion_cohort, outputs, settings, store_of
from tests.made_slides import textured
from tests.outputs import arrays, cosines, table
from tests.stand_in_gpu import stand_in_gpus
from wsipipe.mil.config import MODELS, resolve
from wsipipe.mil.explain import explain
from wsipipe.mil.training import fit

GPU = torch.device("cuda:0")


@pytest.fixture
def gpus(monkeypatch):
    with stand_in_gpus(monkeypatch, count=2) as stand_in:
        yield stand_in


def fit_briefly(variant, device):
    bags, labels = lesion_cohort(12, 40)
    return fit_first(store_of(bags, device), labels, 12, settings(variant, epochs=1, min_steps=2))


def test_the_stand_in_keeps_cudas_rules(gpus):
    there, here = torch.ones(3, device="cuda"), torch.ones(3)
    assert (there[1:] * 2 + torch.tensor(1.0)).device == there[torch.tensor([0])].device == GPU
    assert there.cpu().numpy().sum() == 3
    torch.autograd.grad(there.requires_grad_().cumsum(0).sum(), there)
    assert gpus.unrepeatable == {"cumsum", "grad"}
    mistakes = (
        lambda: there + here,
        lambda: torch.cat([there, there.to("cuda:1")]),
        lambda: here[there.long()],
        lambda: torch.nn.Linear(3, 1).to(GPU)(here),
        lambda: there.numpy(),
    )
    for mistake in mistakes:
        with pytest.raises((RuntimeError, TypeError), match="cuda"):
            mistake()


@pytest.mark.parametrize("name", ["test_resnet", "test_vit"])
def test_extract_gives_the_cpus_features_with_each_thread_on_its_own_gpu(study, gpus, name, caplog):
    encoder = random_weights(study.out / "w.safetensors", name=name)
    on_cpu = wsipipe.extract(**encoder, precision="float32").path
    outcome = wsipipe.extract(**encoder, gpu=True, batch_size=8, icc=True)
    assert "on 2 × cuda (float16)" in outcome.lines[-1] and "WARNING" not in caplog.text
    assert cosines(*(arrays(folder / "s01.h5")["features"] for folder in (on_cpu, outcome.path))).min() > 0.998
    assert gpus.uses <= {(0, 0), (1, 1)}


def test_a_gpu_holds_the_weights_once_in_half_precision(tmp_path, gpus):
    options = random_weights(tmp_path / "w.safetensors", name="test_vit")
    encoder = wsipipe.load_encoder(**options, gpu=True, batch_size=2)
    encoder(textured(64, 64)[None])
    gc.collect()
    assert 0.4 < gpus.bytes_on(GPU) / options["weights"].stat().st_size < 0.6


@pytest.mark.parametrize("model", MODELS)
def test_train_predict_and_heatmap(study, gpus, model):
    brief = {} if model == "linear" else {"hidden": SMALL["hidden"], "epochs": 1, "min_steps": 3}
    trained = wsipipe.train(model=model, name="gpu", folds=2, set=brief, gpu=True)
    predicted = wsipipe.predict("slides/s01.svs", model="gpu", gpu=True)
    drawn = wsipipe.heatmap("slides/s01.svs", model="gpu", gpu=True, picture_px=400)
    assert (predicted.done, drawn.done) == (["s01"], ["s01"]) and gpus.uses
    held_out = table(trained.path / "predictions.csv")["s01"]["p_tumor"]
    assert float(table(predicted.path)["s01"]["p_tumor"]) == pytest.approx(float(held_out), abs=1e-3)


def test_explain(study, gpus):
    outcome = wsipipe.explain(gpu=True)
    assert len(outcome.done) == 12 and not outcome.failed and gpus.uses


def targets_for(task, labels):
    times = np.column_stack([1 + np.arange(len(labels)), np.ones(len(labels))])
    return {"classification": labels, "regression": labels + 0.5, "survival": times}[task]


@pytest.mark.parametrize("recipe", ["default", "paper"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_trains_and_explains_with_kernels_that_repeat(gpus, variant, recipe):
    tasks = ["classification"] if "clam" in variant else ["classification", "regression", "survival"]
    task, (bags, labels) = (
        tasks[list(VARIANTS).index(variant) % len(tasks)],
        lesion_cohort(12, 600 if "transmil" in variant else 40),
    )
    hp = settings(variant, recipe, epochs=1, min_steps=2, **{"landmarks": 4} if recipe == "paper" else {})
    network = fit_first(store_of(bags, GPU), targets_for(task, labels), 12, hp, task).network
    assert {tensor.device for tensor in network.state_dict().values()} == {GPU}
    assert np.isfinite(explain(network, torch.from_numpy(bags[0])).evidence).all()
    assert not gpus.unrepeatable and not torch.are_deterministic_algorithms_enabled()


def test_detectors_are_fitted_and_the_network_scores_the_same_on_a_cpu(gpus):
    bags, labels = lesion_cohort(72, 300)
    network = fit_first(
        store_of(bags, GPU), labels, 72, settings("mhim", epochs=1, min_steps=5, kept_patches=128)
    ).network
    assert network.detectors.count and not gpus.unrepeatable
    on_gpu = outputs(network, bags[:4])
    np.testing.assert_allclose(outputs(network.cpu(), bags[:4]), on_gpu, atol=1e-4)


@pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="this torch compiles no kernels of its own")
@pytest.mark.parametrize(
    "use_gpu",
    [
        lambda: wsipipe.load_encoder(torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(1), torch.nn.Flatten()), gpu=True),
        lambda: fit_briefly("abmil", GPU),
    ],
    ids=["a command", "fit"],
)
def test_no_product_on_a_gpu_needs_a_compiler_even_where_torch_was_imported_first(gpus, use_gpu):
    def is_overridden():
        return "CUDA (inactive)" in torch._C._dispatch_dump("aten::bmm")

    torch.backends.python_native.enable_dispatch_keys("CUDA")
    if not is_overridden():
        pytest.skip("Triton is not installed")
    use_gpu()
    assert not is_overridden()


class Histogram(torch.nn.Linear):
    def forward(self, features):
        return super().forward(features.histc(self.in_features, -3, 3) / features.numel())


def test_an_own_aggregator_with_no_deterministic_kernel_still_trains_and_is_named(gpus, caplog):
    (bags, labels), hp = lesion_cohort(12, 40), resolve("custom", "default", {"epochs": 2, "min_steps": 0})
    options = {"task": "classification", "class_count": 2, "hp": hp, "seed": 0, "aggregator": Histogram}
    on_cpu, on_gpu = (fit(store_of(bags, at), labels, range(10), [10, 11], **options) for at in ("cpu", GPU))
    assert on_gpu.history == on_cpu.history
    assert caplog.text.count("_histc_cuda is not deterministic") == 1


@pytest.mark.gpu
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_seed_repeats_a_model_on_a_real_gpu(variant, caplog):
    first, second = (fit_briefly(variant, GPU).network.state_dict() for _ in range(2))
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    assert "not deterministic" not in caplog.text
