"""A user's own aggregator."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from scipy.special import softmax
from torch import nn

import wsipipe
from tests.conftest import lesion_of
from tests.outputs import arrays
from wsipipe import UsageError, WsipipeError
from wsipipe.cli.main import main


class Attention(nn.Module):
    def __init__(self, width, outputs, sharpness=1):
        super().__init__()
        self.score, self.head, self.sharpness = nn.Linear(width, 1), nn.Linear(width, outputs), sharpness

    def forward(self, features):
        attention = self.sharpness * self.score(features)
        return self.head(attention.softmax(0).T @ features), attention


class Mean(nn.Module):
    def __init__(self, width, outputs):
        super().__init__()
        self.head = self.tied = nn.Linear(width, outputs, bias=False)

    def forward(self, features):
        return self.head(features.mean(0))


def train(aggregator, **options):
    return wsipipe.train(aggregator=aggregator, folds=3, **options)


def test_it_gets_the_same_folds_a_comparison_a_report_and_predictions(study):
    outcome, abmil = train(Attention), wsipipe.load_model("abmil")
    model = outcome.model
    assert model.splits.fold.equals(abmil.splits.fold)
    assert model.metrics["value"]["slide", "auc"] > 0.9
    assert model.comparisons.loc["abmil", "other_value"] == abmil.metrics["value"]["slide", "auc"]
    assert "aggregated by a custom network, Attention" in (outcome.path / "report.html").read_text()

    scored = wsipipe.predict("slides", model="Attention", aggregator=Attention).predictions
    np.testing.assert_allclose(scored.p_tumor, model.predictions.p_tumor, atol=1e-6)


def test_a_heatmap_finds_the_lesion_even_without_attention(study):
    drawn = wsipipe.heatmap("slides/s01.svs", model=train(Mean).model, aggregator=Mean, picture_px=400)
    maps, (x, y, side) = arrays(drawn.path / "s01.h5"), lesion_of(1)
    np.testing.assert_array_equal(maps["attention"], maps["evidence"][:, 1])
    strongest = maps["coords"][maps["evidence"][:, 1].argmax()]
    assert x <= strongest[0] < x + side
    assert y <= strongest[1] < y + side


def test_the_module_gives_all_of_the_output_and_its_evidence_adds_up_to_it(study):
    header, *rows = Path("labels.csv").read_text().splitlines()
    Path("labels.csv").write_text("\n".join([f"{header},size", *(f"{row},{n % 2 * 10}" for n, row in enumerate(rows))]))
    model = train(Attention, target="size", task="regression").model
    score, maps = model.explain(wsipipe.open_features()["s01"].features, folds=[0])
    training = model.splits.query("fold_0 == 'train'").slide_id
    training_mean = np.mean([int(slide_id[1:]) % 2 * 10 for slide_id in training])
    pooled = softmax(maps.attention) @ maps.evidence[:, 0]
    assert training_mean + pooled == pytest.approx(score.scores[0], abs=1e-3)


def test_folds_that_are_given_one_object_are_trained_and_loaded_apart(study):
    module = Mean(wsipipe.open_features()["s01"].features.shape[1], 2)
    given = module.head.weight.clone()
    model = train(lambda *_: module, name="one", set={"epochs": 2, "min_steps": 0}).model
    scored = wsipipe.predict("slides", model="one", aggregator=lambda *_: module).predictions
    np.testing.assert_allclose(scored.p_tumor, model.predictions.p_tumor, atol=1e-6)
    assert module.head.weight.equal(given)


class Top(Mean):
    """The mean of the highest scores. It branches on values, which cannot be vectorised."""

    def __init__(self, width, outputs, count):
        super().__init__(width, outputs)
        self.count = count

    def forward(self, features):
        return self.head(features).topk(self.count if features.isfinite().all() else 0, 0).values.mean(0)


def test_code_that_branches_gets_maps_and_code_that_needs_large_bags_still_predicts(study):
    features = wsipipe.open_features()["s01"].features
    model = train(partial(Top, count=1)).model
    alone = [model.explain(patch[None])[1].evidence[0] for patch in features]
    np.testing.assert_allclose(model.explain(features)[1].evidence, alone, atol=1e-4)
    model = train(partial(Top, count=3)).model
    assert model.predict(features).scores[1] > 0.5
    with pytest.raises(UsageError, match="bag of two patches"):
        model.explain(features)


def test_scoring_needs_the_very_class_again_and_tables_do_not(study):
    train(Attention)
    features = wsipipe.open_features()["s01"].features
    assert len(wsipipe.load_model("Attention").predictions) == 12
    assert "Model Attention: AUC" in repr(wsipipe.status())
    refused = CliRunner().invoke(main, ["predict", "slides", "--model", "Attention"])
    assert (refused.exit_code, "aggregator=Attention" in refused.output) == (1, True)
    for other, message in ((Mean, "other layers"), (partial(Attention, sharpness=5), "computes something else")):
        with pytest.raises(WsipipeError, match=message):
            wsipipe.load_model("Attention", aggregator=other).predict(features)
    with pytest.raises(UsageError, match="built-in"):
        wsipipe.load_model("abmil", aggregator=Attention)


def test_changed_code_is_never_answered_with_the_stored_model(study):
    first, again = (train(Attention).model.predictions for _ in range(2))
    changed = train(partial(Attention, sharpness=0))
    assert first.equals(again)
    assert (len(changed.done), changed.path.name) == (12, "Attention")
    assert not changed.model.predictions.equals(first)


@pytest.mark.parametrize(
    ("aggregator", "options", "message"),
    [
        (Mean(4, 2), {"name": "m"}, "Give its class"),
        (nn.Linear, {}, r"Linear.forward gave shape \[\d+, 2\].*outputs \[2\]"),
        (nn.Identity, {}, "parameters to train"),
        (Mean, {"model": "mhim"}, "takes the place of model="),
        (Mean, {"set": {"hidden": 8}}, "does nothing"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_model(study, aggregator, options, message):
    with pytest.raises(UsageError, match=message):
        train(aggregator, **options)
    assert [path.name for path in (study.out / "models").iterdir()] == ["abmil"]


def test_training_and_loading_leave_the_callers_random_numbers_alone(study):
    before = torch.get_rng_state()
    train(Attention).model.predict(wsipipe.open_features()["s01"].features)
    assert torch.equal(torch.get_rng_state(), before)
