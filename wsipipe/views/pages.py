"""Fills in the pages' templates. It escapes every value, since slide and class names come from users."""

import jinja2

TEMPLATES = jinja2.PackageLoader("wsipipe.views")
_ENVIRONMENT = jinja2.Environment(
    loader=TEMPLATES,
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template_name: str, **context: object) -> str:
    """The HTML of a file in templates/."""
    return _ENVIRONMENT.get_template(template_name).render(context)
