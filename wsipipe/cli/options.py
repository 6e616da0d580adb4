"""Makes click options from the settings, so that each option is described once."""

from typing import Any

import click
from msgspec import inspect

from wsipipe.settings import Settings

_NUMBER_TYPES: dict[type, click.ParamType] = {inspect.IntType: click.INT, inspect.FloatType: click.FLOAT}


def _pairs(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    if not all("=" in value for value in values):
        raise click.BadParameter("write it as KEY=VALUE")
    return {key.strip(): text.strip() for key, _, text in (value.partition("=") for value in values)} or None


def _option(field: Any) -> click.Option:
    described, kind, flag = field.type.extra_json_schema, field.type.type, field.name.replace("_", "-")
    kind = kind.types[0] if isinstance(kind, inspect.UnionType) else kind
    text = described["description"]
    # None stands for "not given", so that a value in the config file holds.
    arguments: dict[str, Any] = {"default": None, "metavar": described.get("title")}
    if isinstance(kind, inspect.BoolType):
        return click.Option([f"--{flag}/--no-{flag}"], help=text, **arguments)
    if isinstance(kind, inspect.DictType):
        return click.Option([f"--{flag}"], help=text, multiple=True, callback=_pairs, metavar=described["title"])
    if field.default is not None:
        text += f"  [default: {field.default}]"
    choices = click.Choice(kind.values) if isinstance(kind, inspect.LiteralType) else click.STRING
    return click.Option([f"--{flag}"], type=_NUMBER_TYPES.get(type(kind), choices), help=text, **arguments)


def options_of(*kinds: type[Settings], leave_out: tuple[str, ...] = ()) -> list[click.Parameter]:
    """Where several settings have one name, the first describes it."""
    fields: dict[str, Any] = {}
    for info in inspect.multi_type_info(kinds):
        assert isinstance(info, inspect.StructType)
        for field in info.fields:
            fields.setdefault(field.name, field)
    return [_option(field) for name, field in fields.items() if name not in leave_out]
