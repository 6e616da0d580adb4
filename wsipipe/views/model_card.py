"""The README.md of an exported model."""

import re

import jinja2

from wsipipe.findings import ARM_TITLES
from wsipipe.results import METRIC_TITLES, counted, mean_rule
from wsipipe.views.exhibits.digits import estimate_text
from wsipipe.views.pages import TEMPLATES
from wsipipe.views.summary import hazard_title, task_title

# An underscore within a word, and `<` before a space, mean nothing to Markdown.
_MARKUP = re.compile(r"[\\`*\[\]|#$~]|<(?! )|&(?=\w+;)|(?<![^\W_])_|_(?![^\W_])")


def _as_text(value: object) -> str:
    return _MARKUP.sub(lambda match: f"\\{match[0]}", " ".join(str(value).split()))


_ENVIRONMENT = jinja2.Environment(
    loader=TEMPLATES, finalize=_as_text, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_ENVIRONMENT.globals.update(
    arm_titles=ARM_TITLES,
    counted=counted,
    estimate_text=estimate_text,
    hazard_title=hazard_title,
    mean_rule=mean_rule,
    task_title=task_title,
    titles=METRIC_TITLES,
)


def render_model_card(**context: object) -> str:
    """Every value stays text, since class and column names come from users."""
    return _ENVIRONMENT.get_template("model_card.md").render(context)
