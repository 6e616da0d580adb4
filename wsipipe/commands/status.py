"""`wsipipe status`: account for every slide, feature set and model."""

import shlex

from wsipipe.errors import WsipipeError
from wsipipe.settings import PathLike
from wsipipe.steps.context import open_workspace
from wsipipe.steps.survey import Survey
from wsipipe.views.text_table import text_table
from wsipipe.workspace.outcome import Outcome

_PROBLEMS_SHOWN = 30


def status(*, every_slide: bool = False, workspace: PathLike | None = None, config: PathLike | None = None) -> Outcome:
    """Describe the workspace, and change nothing. With `every_slide`, add a row for each."""
    space = open_workspace(workspace, config)[0]
    if not space.root.is_dir():
        raise WsipipeError(f"There is no workspace at {space.root}. Run `wsipipe tile SLIDES`, or give --workspace.")
    survey, models = Survey(space), space.models()
    survey.add_slides()
    survey.add_tilings()
    for name, declared in space.feature_sets().items():
        survey.add_features(name, declared)
    for name in models:
        survey.add_model(name)

    outcome, problems, columns = survey.outcome, survey.problems, survey.columns
    shown = sorted(problems.items())[: None if every_slide else _PROBLEMS_SHOWN]
    outcome.lines += [f"Failed: {slide_id}: {reason}" for slide_id, reason in shown]
    if len(shown) < len(problems):
        outcome.lines.append(f"{len(problems) - len(shown):,} more failed; --all lists them.")
    if every_slide:
        slide_ids = sorted({record.slide_id for record in survey.cohort}.union(*columns.values()))
        table = ([slide_id, *(states.get(slide_id, "") for states in columns.values())] for slide_id in slide_ids)
        outcome.lines += text_table(["Slide", *columns], table)
    survey.suggest(_next_command(survey, has_several_models=len(models) > 1))
    return outcome


def _next_command(survey: Survey, *, has_several_models: bool) -> str:
    if not survey.columns:
        return "wsipipe tile SLIDES"
    if not survey.has_features:
        return "wsipipe extract"
    if not survey.current_models:
        return "wsipipe train"
    return f"wsipipe view --model {shlex.quote(survey.current_models[0])}" if has_several_models else "wsipipe view"
