"""Makes click options from the settings, so that each option is described once."""

from typing import Any

import click
from msgspec import inspect

from wsipipe.settings import Settings

_NUMBER_TYPES: dict[type, click.ParamType] = {inspect.IntType: click.INT, inspect.FloatType: click.FLOAT}


def _pairs(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> dict[str, str] | None:
    if not all("=" in value for value in values):
        raise click.BadParameter("write it as KEY=VALUE")
    pairs = {(key.strip(), text.strip()) for key, _, text in (value.partition("=") for value in values)}
    if len(dict(pairs)) < len(pairs):
        raise click.BadParameter("one key has two values")
    return dict(sorted(pairs)) or None


def _only(_context: click.Context, _option: click.Parameter, values: tuple[object, ...]) -> object:
    if len(set(values)) > 1:
        raise click.BadParameter(
            f"it takes one value, and was given {' and '.join(map(str, values))}. Run the command once for each"
        )
    return values[0] if values else None


def _all(_context: click.Context, _option: click.Parameter, values: tuple[str, ...]) -> list[str] | None:
    return list(values) or None


def single_option(flag: str, **arguments: Any) -> click.Option:
    """Click would let the last of two values win without a word."""
    return click.Option([flag], multiple=True, callback=_only, **arguments)


def _option(field: Any) -> click.Option:
    described, kind, flag = field.type.extra_json_schema, field.type.type, field.name.replace("_", "-")
    kinds = kind.types if isinstance(kind, inspect.UnionType) else (kind,)
    kind, text = kinds[0], described["description"]
    # None stands for "not given", so that a value in the config file holds.
    if isinstance(kind, inspect.BoolType):
        return click.Option([f"--{flag}/--no-{flag}"], help=text, default=None)
    if isinstance(kind, inspect.DictType):
        return click.Option([f"--{flag}"], help=text, multiple=True, callback=_pairs, metavar=described["title"])
    if field.default is not None:
        text += f"  [default: {field.default}]"
    if any(isinstance(one, inspect.ListType) for one in kinds):
        return click.Option([f"--{flag}"], help=text, multiple=True, callback=_all, metavar=described["title"])
    choices = click.Choice(kind.values) if isinstance(kind, inspect.LiteralType) else click.STRING
    return single_option(
        f"--{flag}", type=_NUMBER_TYPES.get(type(kind), choices), help=text, metavar=described.get("title")
    )


def options_of(kind: type[Settings]) -> list[click.Parameter]:
    """A flag for each of the settings."""
    info = inspect.type_info(kind)
    assert isinstance(info, inspect.DataclassType)
    return [_option(field) for field in info.fields]
