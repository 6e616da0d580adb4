"""How every command turns its arguments into a workspace, settings and paths."""

import os
from collections.abc import Iterable
from pathlib import Path

from wsipipe.errors import WsipipeError
from wsipipe.settings import Config
from wsipipe.workspace.layout import Workspace

PathLike = str | os.PathLike[str]
SlidePaths = PathLike | Iterable[PathLike]


def open_workspace(workspace: PathLike | None, config: PathLike | None) -> tuple[Workspace, Config]:
    loaded = Config(config)
    return Workspace(workspace or loaded.workspace), loaded


def as_paths(slides: SlidePaths) -> list[Path]:
    return [Path(path).expanduser() for path in ([slides] if isinstance(slides, str | os.PathLike) else slides)]


def existing(path: str, flag: str, *, folder: bool = False) -> Path:
    found = Path(path).expanduser()
    if not (found.is_dir() if folder else found.is_file()):
        raise WsipipeError(f"{flag} {path}: there is no such {'folder' if folder else 'file'}. Check the path.")
    return found


def require_gpu(wanted: bool) -> None:
    """Refuse --gpu at once where there is none. With a driver at hand, torch need not be imported yet."""
    if wanted and not Path("/dev/nvidiactl").exists():
        from wsipipe.stages.devices import find_devices

        find_devices(gpu=True)
