"""The one template environment. It escapes every value, since slide and class names come from users."""

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("wsipipe.views"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def render(template_name: str, **context: object) -> str:
    return _ENVIRONMENT.get_template(template_name).render(context)
