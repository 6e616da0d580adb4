import json

import pytest

import wsipipe
from wsipipe import WsipipeError


def test_the_demo_runs_apart_from_any_study_and_says_that_it_is_synthetic(study, encoder):
    outcome = wsipipe.demo(**encoder)
    assert outcome.path.parts[0] == "wsipipe-demo"
    assert (len(outcome.done), outcome.failed) == (24, {})
    assert "synthetic" in outcome.lines[-1]
    assert "slides are synthetic" in (outcome.path / "report.html").read_text()
    metrics = json.loads((outcome.path / "metrics.json").read_text())["evaluation"]["by_slide"]["metrics"]
    assert metrics["auc"]["value"] > 0.9
    with pytest.raises(WsipipeError, match="holds a study"):
        wsipipe.demo(**encoder, workspace=study.out)
    with pytest.raises(WsipipeError, match="is not the demo's"):
        wsipipe.demo(**encoder, folder=".", workspace="other")
