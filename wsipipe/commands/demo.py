"""`wsipipe demo`: draw a small synthetic cohort, and run everything on it."""

import logging
import os
import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from wsipipe.commands.run import run
from wsipipe.errors import WsipipeError
from wsipipe.resources import cpu_allowance
from wsipipe.results import SYNTHETIC_PREFIX
from wsipipe.settings import DEFAULT_WORKSPACE, DemoSettings
from wsipipe.slides.synthetic import draw_slide, write_slide
from wsipipe.steps.context import Context, Places, command, require_gpu
from wsipipe.views.tables import csv_text
from wsipipe.workspace.batch import for_each_slide
from wsipipe.workspace.files import atomic, write_bytes
from wsipipe.workspace.layout import Workspace
from wsipipe.workspace.outcome import Outcome
from wsipipe.workspace.records import cohort_records

log = logging.getLogger(__name__)

_SLIDES = 24
_NOTICE = "The demo's slides are synthetic: its figures say nothing about real tissue."


class _Drawn(NamedTuple):
    slide_id: str
    number: int


def draw_cohort(folder: Path) -> None:
    """Write `slides/` and `labels.csv`. Half the slides have a tumour, and a third are 40x scans."""
    slides = [_Drawn(f"{SYNTHETIC_PREFIX}{number:02d}", number) for number in range(_SLIDES)]
    rows = [
        {"slide_id": slide_id, "case_id": f"patient-{number:02d}", "label": ("tumor", "normal")[number % 2]}
        for slide_id, number in slides
    ]
    sheet, text = folder / "labels.csv", csv_text(rows).encode()
    if sheet.exists() and sheet.read_bytes() != text:
        raise WsipipeError(f"{sheet} is not the demo's, and would be replaced. Choose another --folder.")

    def draw(slide: _Drawn) -> None:
        if not (path := folder / "slides" / f"{slide.slide_id}.tif").exists():
            pixels = draw_slide(np.random.default_rng(slide.number), with_tumour=slide.number % 2 == 0)
            with atomic(path) as temporary:
                write_slide(temporary, pixels, 0.5 if slide.number % 3 else 0.25)

    outcome = Outcome(folder)
    list(for_each_slide("Drawing synthetic slides", slides, draw, outcome, cpu_allowance()))
    if outcome.failed:
        raise WsipipeError(next(iter(outcome.failed.values())))
    write_bytes(sheet, text)


@dataclass
class DemoArguments(DemoSettings, Places):
    """What `demo` takes."""


@command(DemoArguments, DemoSettings)
def demo(settings: DemoArguments, _: Context) -> Outcome:
    """Draw a synthetic cohort and run everything on it. Unless one is named, the workspace lies in `folder`."""
    require_gpu(settings.gpu)
    folder = Path(settings.folder).expanduser()
    space = Workspace(settings.workspace or os.environ.get("WSIPIPE_WORKSPACE") or folder / DEFAULT_WORKSPACE)
    if any(not record.slide_id.startswith(SYNTHETIC_PREFIX) for record in cohort_records(space)):
        raise WsipipeError(f"{space.root} holds a study, which synthetic slides would spoil. Give another --workspace.")
    log.info(_NOTICE)
    draw_cohort(folder)
    outcome = run(
        folder / "slides",
        workspace=space,
        labels=folder / "labels.csv",
        overwrite=True,
        encoder=settings.encoder,
        weights=settings.weights,
        gpu=settings.gpu,
    )
    outcome.lines += [f"Open {space.heatmaps_folder('abmil') / f'{SYNTHETIC_PREFIX}00.png'}", _NOTICE]
    outcome.next_command = f"wsipipe view --workspace {shlex.quote(str(space.root))}"
    return outcome
