"""The `wsipipe` command."""

import atexit
import gc
import io
import os
import shlex
import signal
import sys
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

import click

import wsipipe
from wsipipe import settings
from wsipipe.cli import stopping
from wsipipe.cli.display import showing_logs
from wsipipe.cli.options import options_of, single_option
from wsipipe.errors import UsageError, WsipipeError
from wsipipe.names import as_text

COULD_NOT_RUN, USAGE, SOME_SLIDES_FAILED = 1, 2, 3
_FAILURES_SHOWN = 30


def _fail(message: str, status: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(status)


def _remove_if_confirmed(*, yes: bool, **arguments: Any) -> Any:
    if yes:
        return wsipipe.remove(**arguments, yes=True)
    click.echo(as_text("\n".join(wsipipe.remove(**arguments).lines)))
    with suppress(click.Abort):  # as when a job has no input
        if click.confirm("Remove them?"):
            outcome = wsipipe.remove(**arguments, yes=True)
            outcome.lines = ["Removed."]
            return outcome
    raise WsipipeError("Nothing was removed. To go ahead without being asked, add --yes.")


def _show_failures(failed: dict[str, str]) -> None:
    """Slides that failed for the very same reason share a line."""
    from wsipipe.workspace.outcome import some_of

    by_reason = defaultdict(list)
    for slide_id, reason in sorted(failed.items()):
        by_reason[reason].append(slide_id)
    reasons = list(by_reason)
    for reason in reasons[:_FAILURES_SHOWN]:
        click.echo(f"Failed: {some_of(by_reason[reason])}: {reason}", err=True)
    if others := [slide_id for reason in reasons[_FAILURES_SHOWN:] for slide_id in by_reason[reason]]:
        click.echo(f"Failed too: {some_of(others)}", err=True)


def _call(function: str, arguments: dict[str, Any]) -> None:
    verbose, places = arguments.pop("verbose"), {f"--{name}": arguments[name] for name in ("workspace", "config")}
    if arguments["config"] is None and Path(settings.CONFIG_NAME).exists():
        arguments["config"] = settings.CONFIG_NAME
    if isinstance(sys.stdout, io.TextIOWrapper):  # a slide's name need not fit the terminal's encoding
        sys.stdout.reconfigure(errors="backslashreplace")
    # By default torch's idle threads spin for milliseconds, which slows training tenfold if another job shares a core.
    os.environ.setdefault("GOMP_SPINCOUNT", "300")
    # Importing torch makes a million objects. Looking through them for cycles, then and at exit, takes half a second.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    try:
        with stopping.stoppable(), showing_logs(verbose):
            outcome = (_remove_if_confirmed if function == "remove" else getattr(wsipipe, function))(**arguments)
    except (WsipipeError, OSError) as error:
        _fail(f"Error: {error}", USAGE if isinstance(error, UsageError) else COULD_NOT_RUN)
    except KeyboardInterrupt as stop:
        number = signal.SIGTERM if isinstance(stop, stopping.Terminated) else signal.SIGINT
        _fail(stopping.MESSAGE, 128 + number)
    _show_failures(outcome.failed)
    for line in outcome.lines:
        click.echo(as_text(line))
    if outcome.next_command:
        flags = (
            f" {flag} {shlex.quote(path)}" for flag, path in places.items() if path and flag not in outcome.next_command
        )
        click.echo(as_text(f"Next: {outcome.next_command}{''.join(flags)}"))
    sys.exit(SOME_SLIDES_FAILED if outcome.failed else 0)


class _InOrderOfUse(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(cls=_InOrderOfUse, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(wsipipe.__version__, message="wsipipe %(version)s")
def main() -> None:
    """From whole-slide images and a label sheet to a classifier and attention heatmaps. For research only.

    \b
        wsipipe tile slides/
        wsipipe extract --gpu
        wsipipe train --labels labels.csv
        wsipipe heatmap slides/x.svs
    """


def _add(name: str, text: str, *parameters: click.Parameter, function: str | None = None) -> None:
    common = [
        single_option(
            "--workspace",
            metavar="DIR",
            help=f"Where results are kept.  [default: $WSIPIPE_WORKSPACE or {settings.DEFAULT_WORKSPACE}]",
        ),
        single_option("--config", metavar="FILE", help=f"Settings.  [default: {settings.CONFIG_NAME}, if it exists]"),
        click.Option(["-v", "--verbose"], is_flag=True, help="Also log details and tracebacks."),
    ]

    def callback(**arguments: Any) -> None:
        _call(function or name, arguments)

    main.add_command(click.Command(name, help=text, params=[*parameters, *common], callback=callback))


_SLIDES = click.Argument(["slides"], nargs=-1)
_add(
    "tile",
    "Find tissue and lay a grid of patches on slide files or folders.",
    _SLIDES,
    *options_of(settings.TileSettings),
)
_add("extract", "Encode every patch with a frozen backbone.", *options_of(settings.ExtractSettings))
_add("train", "Train and cross-validate a model on the features.", *options_of(settings.TrainSettings))
_add("heatmap", "Draw a model's attention and evidence over slides.", _SLIDES, *options_of(settings.HeatmapSettings))
_add("predict", "Score slides with a model.", _SLIDES, *options_of(settings.PredictSettings))
_add(
    "explain",
    "Write an atlas of the cohort's tissue patterns, and of what a model makes of each.",
    *options_of(settings.ExplainSettings),
)
_add(
    "compare",
    "Set models side by side, on the patients that all of them held out.",
    click.Argument(["models"], nargs=-1, metavar="MODEL MODEL..."),
    single_option("--name", metavar="NAME", help="The comparison's name.  [default: the models' names]"),
)
_add(
    "export",
    "Write a model for release, with a model card and without any slide's or patient's id.",
    click.Argument(["model"], required=False),
    single_option("--to", metavar="DIR", required=True, help="A new folder."),
)
_add(
    "run",
    "Tile, extract, train and draw heatmaps in one go.",
    _SLIDES,
    *options_of(settings.RunSettings),
)
_add("demo", "Draw a small synthetic cohort and run everything on it.", *options_of(settings.DemoSettings))
_add(
    "import",
    "Take in a folder of features made by CLAM, TRIDENT or STAMP or of .pt tensors, or a table of slide embeddings.",
    click.Argument(["folder"]),
    *options_of(settings.ImportSettings),
    function="import_features",
)
_add(
    "status",
    "Account for every slide, feature set and model.",
    click.Option(["--all", "every_slide"], is_flag=True, help="List each slide."),
)
_add(
    "remove",
    "Delete slides' results, a feature set or a model, after listing what depends on them. Source files stay.",
    click.Option(["--slide"], metavar="ID", multiple=True, help="A slide, with all its results. May be repeated."),
    single_option("--features", metavar="NAME", help="A feature set."),
    single_option("--model", metavar="NAME", help="A model, with its predictions, heatmaps and atlas."),
    click.Option(["-y", "--yes"], is_flag=True, help="Do not ask first."),
)
_add(
    "encoders",
    "List the encoders, or fetch weights ahead of time.",
    click.Option(["--fetch"], metavar="NAME", multiple=True, help="Download this encoder's weights."),
    function="list_encoders",
)
_add("view", "Browse slides, predictions and heatmaps in a local page.", *options_of(settings.ViewSettings))
