"""Whole hashes of large files outside the workspace, remembered so that an idle rerun does not read them again."""

from contextlib import suppress
from pathlib import Path

from wsipipe.encoders.config_files import local_config, with_config
from wsipipe.errors import WsipipeError
from wsipipe.recipes import EncoderRecipe, digest
from wsipipe.slides.fingerprint import Stamp, stamp, whole_hash
from wsipipe.workspace.files import Stored, read_json, write_json
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.records import path_hints


class _Hash(Stored, frozen=True):
    stamp: Stamp
    hash: str


def remembered_hash(workspace: Workspace, path: Path) -> str:
    """`whole_hash`, which is computed again only when the file's stamp has changed."""
    note, now = workspace.root / ".hashes" / f"{digest(path_hints(workspace, path)[0])}.json", stamp(path)
    if (known := read_json(note, _Hash)) and known.stamp == now:
        return known.hash
    known = _Hash(now, whole_hash(path))
    with suppress(WsipipeError):  # in a read-only workspace the file is merely read again
        write_json(note, known)
    return known.hash


def encoder_files_hash(workspace: Workspace, encoder: EncoderRecipe, weights: Path) -> str:
    """Of a file of weights, and of any config files of the user's that go with it."""
    return with_config(remembered_hash(workspace, weights), local_config(encoder, weights))
