"""Every option, defined once for the command line, the config file and the Python API."""

import os
import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from difflib import get_close_matches
from pathlib import Path
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Literal,
    NewType,
    Protocol,
    TypeAlias,
    TypeVar,
    dataclass_transform,
    get_args,
)

import msgspec
from msgspec import Meta

from wsipipe.errors import UsageError
from wsipipe.names import as_text
from wsipipe.recipes import Precision
from wsipipe.user_files import FrameSheet, is_data_frame

CONFIG_NAME = "wsipipe.toml"
DEFAULT_WORKSPACE = "wsipipe-out"
WORKSPACE_MARKER = ".wsipipe"
DEFAULT_MPP, DEFAULT_SIZE_PX = 0.5, 256

if TYPE_CHECKING:
    import pandas

    PathLike = str | os.PathLike[str]
    SheetLike: TypeAlias = PathLike | pandas.DataFrame
else:
    PathLike = NewType("PathLike", str)  # paths are turned into text before they are checked
    SheetLike = NewType("SheetLike", str)  # a DataFrame is not checked here, and becomes a FrameSheet


class HasModule(Protocol):
    """A CustomEncoder. Naming its class would import torch."""

    @property
    def module(self) -> Any:
        """The network."""


EncoderModule = Callable[..., Any] | HasModule
# Builds a user's own `nn.Module` from the number of features of a patch and the number of outputs
AggregatorClass = Callable[[int, int], Any]
ModelKind = Literal["abmil", "mhim", "transmil", "dsmil", "clam", "mean", "max", "linear"]
RecipeKind = Literal["default", "paper"]
Mpp = Annotated[float, Meta(ge=0.01, le=100)]
Count = Annotated[int, Meta(ge=1, le=65_536)]
Overlap = Annotated[float, Meta(ge=0, le=4096)]
Seed = Annotated[int, Meta(ge=0, lt=2**31)]
T = TypeVar("T")
S = TypeVar("S", bound="Settings")


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def keywords(group: type[T]) -> type[T]:
    """A dataclass of keyword arguments. Each further method that it generated would slow down --help."""
    return dataclass(kw_only=True, eq=False, repr=False)(group)


def _help(text: str, metavar: str | None = None) -> Meta:
    return Meta(description=text, title=metavar)


Gpu = Annotated[bool, _help("Use the visible GPUs.")]
Threads = Annotated[Count | None, _help("Cores to use.  [default: all that the job may use]")]
MemoryGb = Annotated[
    Annotated[float, Meta(gt=0, le=1e6)] | None, _help("Memory for bags.  [default: half of the job's]")
]
Shard = Annotated[str | None, _help("Process only share I of N, counting from 0.", "I/N")]
SlideMpp = Annotated[Mpp | None, _help("Microns per pixel of slides that state none.")]
MppSheet = Annotated[
    SheetLike | None, _help("Sheet of slide_id and mpp that overrides the slides' own values.", "FILE")
]
ManifestFile = Annotated[SheetLike | None, _help("Sheet of slide_id and path, in place of SLIDES.", "FILE")]
Roi = Annotated[PathLike | None, _help("Folder of regions to keep or exclude, named after their slides.", "DIR")]
MixedRoi = Annotated[bool, _help("Go on although only some slides are cut down to their --roi outlines.")]
Weights = Annotated[PathLike | None, _help("The encoder's weights or checkpoint, instead of downloading them.", "FILE")]
MovedSlides = Annotated[PathLike | None, _help("Where the slides are now, if they have moved.", "DIR")]
SlidesToShow = Annotated[
    PathLike | None, _help("Where the slides are, if they have moved or the features were imported.", "DIR")
]
# One column, or several
Columns = str | list[str]
Subgroups = Annotated[
    Columns | None, _help("Report the result in each group of this column. May be repeated.", "COLUMN")
]
ModelName = Annotated[PathLike | None, _help("A model's name or folder.  [default: the only model]", "NAME")]


@keywords
class Settings:
    """A group of options. Each field's annotation holds its range and its help."""


@keywords
class TilingOptions(Settings):
    """What `tile` and `run` share."""

    mpp: Annotated[Mpp | None, _help(f"Microns per pixel of a patch.  [default: {DEFAULT_MPP}]")] = None
    size: Annotated[
        Annotated[int, Meta(ge=16, le=4096)] | None,
        _help(f"Patch side in pixels at --mpp.  [default: {DEFAULT_SIZE_PX}]"),
    ] = None
    overlap: Annotated[Overlap, _help("Overlap of neighbours in pixels or, below 1, as a share.")] = 0
    min_tissue: Annotated[float, Meta(ge=0, le=1), _help("Share of a patch that must be tissue.")] = 0.25
    keep_ink: Annotated[bool, _help("Do not remove pen marks.")] = False
    drop_blurred: Annotated[bool, _help("Leave out patches that are out of focus. Reads every patch.")] = False
    max_patches: Annotated[
        Annotated[int, Meta(ge=1, le=2_000_000)] | None,
        _help("Keep an evenly spread sample of this many on each slide."),
    ] = None
    manifest: ManifestFile = None
    export_patches: Annotated[bool, _help("Also save each patch as a PNG.")] = False
    slide_mpp: SlideMpp = None
    mpp_sheet: MppSheet = None
    roi: Roi = None
    threads: Threads = None


@keywords
class TileSettings(TilingOptions):
    """The options of `tile`."""

    shard: Shard = None


@keywords
class EncodingOptions(Settings):
    """What `extract` and `run` share."""

    encoder: Annotated[str, _help("A name from `wsipipe encoders`, a timm name, or hf:OWNER/NAME.", "NAME")] = (
        "resnet50"
    )
    weights: Weights = None
    precision: Annotated[Precision, _help("auto is half precision where that matches float32.")] = "auto"
    icc: Annotated[bool, _help("Apply embedded colour profiles.")] = False
    gpu: Gpu = False
    batch_size: Annotated[Count | None, _help("Patches in a batch.  [default: automatic]")] = None
    compile: Annotated[bool | None, _help("Use torch.compile.  [default: on long GPU runs]")] = None
    threads: Threads = None


@keywords
class ExtractSettings(EncodingOptions):
    """The options of `extract`."""

    tiling: Annotated[str | None, _help("The tiling to use, if there are several.", "NAME")] = None
    slides: MovedSlides = None
    shard: Shard = None


@keywords
class ColumnOptions(Settings):
    """Name a label sheet's columns, where their headings are not the usual ones."""

    slide_column: Annotated[str | None, _help("The sheet's column of slide names.", "COLUMN")] = None
    case_column: Annotated[str | None, _help("The sheet's column of patients.", "COLUMN")] = None
    site_column: Annotated[str | None, _help("The sheet's column of hospitals.", "COLUMN")] = None

    @property
    def headings(self) -> dict[str, str]:
        """Those that were given, by their usual names."""
        given = {"slide_id": self.slide_column, "case_id": self.case_column, "site": self.site_column}
        return {usual: heading for usual, heading in given.items() if heading}


@keywords
class TrainingOptions(ColumnOptions):
    """What `train` and `run` share."""

    labels: Annotated[
        SheetLike | None, _help("The label sheet.  [default: labels.csv, here or beside the slides]", "FILE")
    ] = None
    target: Annotated[Columns, _help("The column to predict. Repeat it for one model each.", "COLUMN")] = "label"
    task: Annotated[Literal["classification", "ordinal", "regression"], _help("What the target column holds.")] = (
        "classification"
    )
    order: Annotated[str | list[str | int] | None, _help("The ordinal classes, from lowest to highest.", "A,B,C")] = (
        None
    )
    time: Annotated[str | None, _help("Train for survival, with this column of times, or A|B for two.", "COLUMN")] = (
        None
    )
    event: Annotated[str | None, _help("Survival column in which 1 means that the event happened.", "COLUMN")] = None
    censored: Annotated[str | None, _help("Survival column in which 1 means censored.", "COLUMN")] = None
    positive: Annotated[str | None, _help("The positive one of two classes.", "CLASS")] = None
    covariates: Annotated[
        Columns | None, _help("A clinical column to use beside the slide. May be repeated.", "COLUMN")
    ] = None
    subgroups: Subgroups = None
    specificity: Annotated[
        Annotated[float, Meta(gt=0, lt=1)] | None,
        _help("Set the threshold for this specificity, such as 0.9, on each fold's training patients."),
    ] = None
    model: Annotated[ModelKind, _help("The network and its training method.")] = "abmil"
    name: Annotated[str | None, _help("The model's name.  [default: --model]", "NAME")] = None
    recipe: Annotated[RecipeKind, _help("paper is the published network and schedule.")] = "default"
    set: Annotated[dict[str, Any], _help("Set a hyperparameter. May be repeated.", "KEY=VALUE")] = field(
        default_factory=dict
    )
    folds: Annotated[int, Meta(ge=2, le=100), _help("Cross-validation folds.")] = 5
    splits: Annotated[
        SheetLike | None, _help("Your own folds: a sheet, a model's splits.csv, or a folder of CLAM's.", "FILE|DIR")
    ] = None
    repeats: Annotated[int, Meta(ge=1, le=100), _help("Repeats of the cross-validation.")] = 1
    seed: Annotated[Seed, _help("Seed of the folds and of training.")] = 0
    group_by: Annotated[Literal["auto", "patient", "site"], _help("What folds keep whole.")] = "auto"
    pool_patients: Annotated[bool, _help("Pool each patient's slides into one bag.")] = False
    mixed_roi: MixedRoi = False
    memory_gb: MemoryGb = None
    overwrite: Annotated[bool, _help("Replace a finished model of this name that has other settings.")] = False
    gpu: Gpu = False
    threads: Threads = None


@keywords
class TrainSettings(TrainingOptions):
    """The options of `train`."""

    features: Annotated[str | None, _help("The feature set to use, if there are several.", "NAME")] = None
    skip_missing: Annotated[bool, _help("Train although some labelled slides still await extraction.")] = False


@keywords
class RunSettings(TrainingOptions, EncodingOptions, TilingOptions):
    """The options of three commands, less those that pick among earlier results or split the work."""


@keywords
class ScoreSettings(Settings):
    """What `predict` and `heatmap` share."""

    model: ModelName = None
    manifest: ManifestFile = None
    gpu: Gpu = False
    weights: Weights = None
    slide_mpp: SlideMpp = None
    mpp_sheet: MppSheet = None
    roi: Roi = None
    features: Annotated[str | None, _help("An imported feature set to score, in place of the model's own.", "NAME")] = (
        None
    )
    shard: Shard = None
    threads: Threads = None


@keywords
class PredictSettings(ColumnOptions, ScoreSettings):
    """The options of `predict`."""

    labels: Annotated[SheetLike | None, _help("A sheet of labels to evaluate against, or of covariates.", "FILE")] = (
        None
    )
    subgroups: Subgroups = None
    mixed_roi: MixedRoi = False


@keywords
class HeatmapSettings(ScoreSettings):
    """The options of `heatmap`."""

    overlap: Annotated[Overlap | None, _help("A finer map: overlap in pixels or, below 1, as a share.")] = None
    annotations: Annotated[PathLike | None, _help("Folder of tumour annotations to score the maps against.", "DIR")] = (
        None
    )
    picture_px: Annotated[int, Meta(ge=400, le=12_000), _help("Long side of the map in the picture.")] = 1200


@keywords
class ImportSettings(Settings):
    """The options of `import`."""

    encoder: Annotated[str | None, _help("The encoder's name, where the files do not give it.", "NAME")] = None
    name: Annotated[str | None, _help("Keep these slides apart, as a feature set of this name.", "NAME")] = None
    join: Annotated[
        bool | None, _help("Add them to the training cohort.  [default: until a model is trained, or from its folder]")
    ] = None


@keywords
class ExplainSettings(Settings):
    """The options of `explain`."""

    model: ModelName = None
    slides: SlidesToShow = None
    memory_gb: MemoryGb = None
    gpu: Gpu = False
    threads: Threads = None


@keywords
class ViewSettings(Settings):
    """The options of `view`."""

    model: ModelName = None
    host: Annotated[str, _help("Address to listen on.", "ADDRESS")] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65_535), _help("Port to listen on; 0 picks a free one.")] = 8765
    slides: SlidesToShow = None


@keywords
class DemoSettings(Settings):
    """The options of `demo`."""

    folder: Annotated[PathLike, _help("Where to draw the synthetic slides.", "DIR")] = "wsipipe-demo"
    encoder: Annotated[str, _help("A name from `wsipipe encoders`, a timm name, or hf:OWNER/NAME.", "NAME")] = (
        "resnet50"
    )
    weights: Weights = None
    gpu: Gpu = False


SECTIONS: dict[str, type[Settings]] = {
    "tile": TileSettings,
    "extract": ExtractSettings,
    "train": TrainSettings,
    "heatmap": HeatmapSettings,
    "predict": PredictSettings,
    "import": ImportSettings,
    "explain": ExplainSettings,
    "view": ViewSettings,
    "demo": DemoSettings,
}
# These are compared with text, and never opened as paths.
_TEXT_OPTIONS = (
    *("target", "time", "event", "censored", "positive", "name", "encoder", "features", "order"),
    *("covariates", "subgroups", "slide_column", "case_column", "site_column"),
)
_SHEET_OPTIONS = ("labels", "splits", "manifest", "mpp_sheet")


def listed(columns: Columns | None) -> list[str]:
    """An option that may be repeated, as a list without repeats."""
    return [columns] if isinstance(columns, str) else list(dict.fromkeys(columns or ()))


def _as_texts(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_as_texts, value))
    return as_text(value) if isinstance(value, str) else value


def option_names(kind: type[Settings]) -> list[str]:
    """As keywords, with underscores."""
    return [option.name for option in fields(kind)]


def describe_options(kind: type[Settings]) -> str:
    """A line of help for each option."""
    # The help is the last item of each annotation.
    return "\n".join(f"{option.name}: {get_args(option.type)[-1].description}" for option in fields(kind))


def require_known(keys: Mapping[str, object], known: list[str], where: str = "") -> None:
    """Refuse a key that is not `known`, and suggest the nearest ones. `where` ends the message's first part."""
    for key in keys:
        if key not in known:
            raise UsageError(
                f"Unknown setting {key!r}{where}. Use one of: {', '.join(get_close_matches(key, known) or known)}."
            )


def _convert(values: Mapping[str, object], kind: type[S], where: str = "") -> S:
    require_known(values, option_names(kind), where)
    frames = {key: FrameSheet(values[key], key) for key in _SHEET_OPTIONS if is_data_frame(values.get(key))}
    plain = {
        key: os.fspath(value) if isinstance(value, os.PathLike) else value
        for key, value in values.items()
        if key not in frames
    }
    plain |= {key: _as_texts(value) for key, value in plain.items() if key in _TEXT_OPTIONS}
    try:
        return replace(msgspec.convert(plain, kind, strict=False), **frames)
    except msgspec.ValidationError as error:
        reason, _, place = str(error).partition(" - at `$.")
        key = re.split(r"\W", place)[0]
        raise UsageError(f"Bad value {plain.get(key)!r} for {key.replace('_', '-')}{where}: {reason}.") from None


class Config:
    """A config file's content, checked whole. Without a file it is empty."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        try:
            content = tomllib.loads(Path(path).read_text("utf-8-sig")) if path else {}
        except (OSError, ValueError) as error:
            raise UsageError(f"{path} cannot be read as UTF-8 TOML: {error}. Correct it or remove it.") from None
        require_known(content, ["workspace", *SECTIONS], f" in {path}")
        self.workspace = str(content.pop("workspace", "")) or os.environ.get("WSIPIPE_WORKSPACE") or DEFAULT_WORKSPACE
        self._given: dict[type[Settings], dict[str, object]] = {}
        for name, section in content.items():
            if not isinstance(section, dict):
                raise UsageError(f"{name!r} in {path} must be a section: write [{name}] with its settings below.")
            self._given[SECTIONS[name]] = {key.replace("-", "_"): value for key, value in section.items()}
            _convert(self._given[SECTIONS[name]], SECTIONS[name], f" in [{name}] of {path}")

    def given(self, kind: type[Settings]) -> dict[str, object]:
        """Only what the file states in this command's section."""
        return self._given.get(kind, {})

    def settings(self, kind: type[S], options: Mapping[str, object] | None = None) -> S:
        """Defaults, then the file, then `options`. An option of None is not given."""
        values = dict(self.given(kind))
        for key, value in (options or {}).items():
            if isinstance(value, dict) and isinstance(configured := values.get(key), dict):
                values[key] = configured | value
            elif value is not None:
                values[key] = value
        return _convert(values, kind)


def overlap_px(overlap: float, size_px: int) -> int:
    """--overlap in pixels. Below 1 it is a share of the patch's side."""
    pixels = round(overlap * size_px if overlap < 1 else overlap)
    if pixels >= size_px:
        raise UsageError(f"--overlap {overlap:g} must be less than the patch side of {size_px} px.")
    return pixels
