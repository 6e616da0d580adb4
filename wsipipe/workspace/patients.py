"""Whose slide is whose, as any sheet given in this workspace has said. It outlasts the models."""

import time
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from wsipipe.cohort.ids import id_key
from wsipipe.errors import WsipipeError
from wsipipe.workspace.files import Stored, read_json, write_json
from wsipipe.workspace.layout import Workspace


class Link(NamedTuple):
    """A sheet's claim that the scan with this id and fingerprint is of this patient."""

    name: str
    fingerprint: str
    case_id: str


class _Links(Stored, frozen=True):
    links: list[Link]


class Patients:
    """Each run adds a file, so that runs at once lose nothing. Of two claims about one scan, the later holds."""

    def __init__(self, workspace: Workspace) -> None:
        self._folder = workspace.root / "patients"
        self._by_name: dict[str, dict[str, str]] = defaultdict(dict)
        self._by_content: dict[str, dict[str, str]] = defaultdict(dict)
        self._by_file: dict[Path, list[Link]] = {}
        for path in sorted(self._folder.glob("[0-9]*.json")):
            if (stored := read_json(path, _Links)) is None:
                raise WsipipeError(f"{path} is damaged. Delete it, and give the slides' case_id again with --labels.")
            self._by_file[path] = stored.links
            self._learn(stored.links)

    def _learn(self, links: list[Link]) -> None:
        for name, fingerprint, case_id in links:
            self._by_name[id_key(name)][fingerprint] = self._by_content[fingerprint][id_key(name)] = case_id

    def add(self, links: Iterable[Link]) -> None:
        """Store those links that are news."""
        new = [link for link in links if self._by_name[id_key(link.name)].get(link.fingerprint) != link.case_id]
        if new:
            write_json(self._folder / f"{time.time_ns()}-{uuid.uuid4().hex[:8]}.json", _Links(new))
            self._learn(new)

    def of_scan(self, name: str, fingerprint: str) -> str | None:
        """The scan's case_id, under this id or any other. A tissue microarray has one only under a core's id."""
        if case_id := self._by_name[id_key(name)].get(fingerprint):
            return case_id
        on_scan = set(self._by_content[fingerprint].values())
        return on_scan.pop() if len(on_scan) == 1 else None

    def of_namesakes(self, name: str) -> list[str]:
        """The patients of all scans that have gone by this id."""
        return list(self._by_name[id_key(name)].values())

    def relatives(self, scans: Iterable[tuple[str, str]]) -> set[str]:
        """The ids of all slides of these scans' patients. A scan is an id and a fingerprint."""
        own = {id_key(case_id) for scan in scans if (case_id := self.of_scan(*scan))}
        return {link.name for links in self._by_file.values() for link in links if id_key(link.case_id) in own}

    def forget(self, scans: Collection[tuple[str, str]], names: Collection[str]) -> None:
        """Delete the links of these `scans`, and every link of these `names`."""
        for path, links in self._by_file.items():
            kept = [link for link in links if link.name not in names and (link.name, link.fingerprint) not in scans]
            if len(kept) < len(links):
                write_json(path, _Links(kept))
