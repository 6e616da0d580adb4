"""`wsipipe explain`: an atlas of the cohort's tissue patterns, and of what a model makes of each."""

from dataclasses import dataclass
from pathlib import Path

from wsipipe.recipes import digest
from wsipipe.settings import ExplainSettings
from wsipipe.steps.atlas.members import Member, find_members, slides_at_hand
from wsipipe.steps.context import Context, OwnAggregator, Places, command, require_gpu
from wsipipe.steps.inference.model import find_model
from wsipipe.steps.intake import find_slides_to_show
from wsipipe.workspace.explanations import COHORT_FILES, PAGE_FILE, Explanation, SlidePatterns, read_explanation
from wsipipe.workspace.inventory import Inventory
from wsipipe.workspace.outcome import Outcome

_ATLAS_VERSION = 1  # raise it when the same model would get another atlas


@dataclass
class ExplainArguments(ExplainSettings, OwnAggregator, Places):
    """What `explain` takes."""


@command(ExplainArguments, ExplainSettings)
def explain(settings: ExplainArguments, context: Context) -> Outcome:
    """Write an atlas of the cohort's tissue patterns, and of what a model makes of each."""
    space, config, _ = context
    require_gpu(settings.gpu)
    model = find_model(space, config, settings.model, gpu=settings.gpu, aggregator=settings.aggregator)
    model.require_cohort()
    model.require_aggregator()
    folder = space.explanation_folder(model.name)
    outcome = Outcome(folder, next_command=f"wsipipe view {model.option}".strip())
    if settings.slides:
        find_slides_to_show(space, settings.slides, outcome)
    inventory = Inventory(space)
    members = find_members(model, inventory, outcome)
    slides = slides_at_hand(members, inventory)

    feature_keys = [file.header.key for member in members for file in member.files]
    key = digest(_ATLAS_VERSION, model.card.key, feature_keys, [slide.record.inputs for slide in slides.values()])
    explanation = read_explanation(folder, model.card.key)
    if explanation and explanation.key == key and _is_whole(folder, explanation, members):
        outcome.reused = explanation.slide_ids
    else:
        from wsipipe.steps.atlas.writing import write_explanation  # imports torch

        explanation = write_explanation(model, members, slides, key, settings, outcome)
        outcome.done = explanation.slide_ids

    outcome.lines += [f"Slides: {outcome.tally()}.", *explanation.lines]
    if missing := len(set(explanation.slide_ids) - slides.keys()):
        has_coordinates = any(file.header.has_coordinates for member in members for file in member.files)
        remedy = "Give --slides DIR to have them" if has_coordinates else "Their features have no coordinates"
        outcome.lines.append(f"There are no pictures from {missing:,} of the slides. {remedy}.")
    outcome.lines.append(f"Atlas: {folder / PAGE_FILE}")
    return outcome


def _is_whole(folder: Path, explanation: Explanation, members: list[Member]) -> bool:
    stored = SlidePatterns(folder, explanation.patterns_hash)
    slides = (slide for member in members for slide in zip(member.bag.slide_ids, member.files, strict=True))
    return all((folder / name).is_file() for name in COHORT_FILES) and all(stored.header(*slide) for slide in slides)
