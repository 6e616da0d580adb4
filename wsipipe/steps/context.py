"""How every command turns its arguments into settings, a workspace and paths."""

import functools
import inspect
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec, TypeVar, get_type_hints

from wsipipe.errors import UsageError, WsipipeError
from wsipipe.settings import (
    AggregatorClass,
    Config,
    EncoderModule,
    EncodingOptions,
    PathLike,
    Settings,
    describe_options,
    keywords,
    option_names,
    require_known,
)
from wsipipe.user_files import FrameSheet, SheetSource
from wsipipe.workspace.layout import Workspace

P = ParamSpec("P")
A = TypeVar("A")
R = TypeVar("R")

SlidePaths = PathLike | Iterable[PathLike]
NOT_IN_A_NAME = re.compile(r"[/\\\x00-\x1f]")


@keywords
class Places:
    """The arguments that every command takes."""

    workspace: PathLike | None = None
    config: PathLike | None = None


@keywords
class OwnEncoder:
    """The argument of commands that may encode patches for a model, which only Python can give."""

    encoder: EncoderModule | None = None


@keywords
class OwnAggregator:
    """The argument of commands that run a model, which only Python can give."""

    aggregator: AggregatorClass | None = None


class Context(NamedTuple):
    """Where a command runs. `given` holds the options that its caller set, as against the config file."""

    space: Workspace
    config: Config
    given: dict[str, Any]


def command(
    arguments: Callable[P, A], settings: type[Settings]
) -> Callable[[Callable[[A, Context], R]], Callable[P, R]]:
    """Give a command the signature of `arguments`, a dataclass that extends `settings`.

    Editors and type checkers then see each option as a keyword. The command gets them checked, and filled in from the
    config file.
    """
    options, takes_module = option_names(settings), issubclass(settings, EncodingOptions)

    def decorate(body: Callable[[A, Context], R]) -> Callable[P, R]:
        signature = _plain_signature(arguments, returns=inspect.signature(body).return_annotation)

        @functools.wraps(body)
        def call(*positional: P.args, **named: P.kwargs) -> R:
            require_known(named, list(signature.parameters))
            passed = signature.bind(*positional, **named).arguments
            # A user's own module is no setting that a file could hold, and is checked where it is loaded.
            objects = {"encoder"} if takes_module and not isinstance(passed.get("encoder"), str | None) else set()
            others = {name: value for name, value in passed.items() if name not in options or name in objects}
            given = {name: value for name, value in passed.items() if name not in others and value is not None}
            space, config = open_workspace(others.get("workspace"), others.get("config"))
            build: Callable[..., A] = arguments
            return body(build(**vars(config.settings(settings, given)) | others), Context(space, config, given))

        call.__signature__ = signature  # type: ignore[attr-defined]
        call.__annotations__ = {name: parameter.annotation for name, parameter in signature.parameters.items()}
        call.__annotations__["return"] = signature.return_annotation
        call.__doc__ = f"{inspect.getdoc(body)}\n\n{describe_options(settings)}"
        return call

    return decorate


def _plain_signature(arguments: Callable[..., object], returns: object) -> inspect.Signature:
    """Without the ranges and help that the annotations carry, which would bury the types in a tooltip."""
    types = get_type_hints(arguments)
    parameters = inspect.signature(arguments).parameters.values()
    plain = [parameter.replace(annotation=types[parameter.name]) for parameter in parameters]
    return inspect.Signature(plain, return_annotation=returns)


def open_workspace(workspace: PathLike | None, config: PathLike | None) -> tuple[Workspace, Config]:
    """The workspace that is named, or else the config file's or the default one."""
    loaded = Config(config)
    return Workspace(workspace or loaded.workspace), loaded


def as_paths(slides: SlidePaths) -> list[Path]:
    """One path or many, as a list."""
    listed = [slides] if isinstance(slides, str | os.PathLike) else slides
    return [Path(path).expanduser() for path in listed]


def existing(path: PathLike, flag: str, *, folder: bool = False) -> Path:
    """The file or folder that an option names. The error for a missing one names `flag`."""
    found = Path(path).expanduser()
    if not (found.is_dir() if folder else found.is_file()):
        raise WsipipeError(f"{flag} {path}: there is no such {'folder' if folder else 'file'}. Check the path.")
    return found


def given_sheet(sheet: PathLike | FrameSheet, flag: str) -> SheetSource:
    """The file or the DataFrame that an option gives."""
    return sheet if isinstance(sheet, FrameSheet) else existing(sheet, flag)


def folder_name(name: str) -> str:
    """A --name, if a folder can have it."""
    if name.startswith(".") or NOT_IN_A_NAME.search(name) or len(name.encode()) > 200:
        raise UsageError(f"--name {name!r} must be a folder name of up to 200 bytes, with no slash or leading dot.")
    return name


def require_gpu(wanted: bool) -> None:
    """Refuse --gpu at once where there is none. With a driver at hand, torch need not be imported yet."""
    if wanted and not Path("/dev/nvidiactl").exists():
        from wsipipe.steps.devices import find_devices

        find_devices(gpu=True)
