"""Writes a page that has a folder to itself, with its figures and tables beside it."""

from pathlib import Path
from typing import TYPE_CHECKING

from wsipipe.workspace.files import Stored, read_json, write_bytes, write_json

if TYPE_CHECKING:
    from wsipipe.views.exhibits.document import Document

PAGE_FILE = "index.html"
_LIST_FILE = ".exhibits.json"


class _Exhibits(Stored, frozen=True):
    names: list[str]


def write_document(folder: Path, document: "Document", page: str = PAGE_FILE) -> Path:
    """Return the page. The files of an earlier one go, and the user's own stay."""
    exhibits, earlier = document.exhibit_files(), read_json(folder / _LIST_FILE, _Exhibits)
    for stale in set(earlier.names if earlier else ()) - exhibits.keys():
        if (folder / stale).resolve().is_relative_to(folder.resolve()):
            (folder / stale).unlink(missing_ok=True)
    for name, content in exhibits.items():
        write_bytes(folder / name, content)
    write_bytes(folder / page, document.html().encode())
    write_json(folder / _LIST_FILE, _Exhibits(list(exhibits)))
    return folder / page


def has_its_exhibits(folder: Path) -> bool:
    """Whether every figure and table is there. Their content is not checked, since a user may have edited them."""
    listed = read_json(folder / _LIST_FILE, _Exhibits)
    return bool(listed and all((folder / name).is_file() for name in listed.names))
