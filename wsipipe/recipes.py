"""Everything that decides a result, as values that are hashed into folder names and stored with models."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from typing import Any, Literal

import msgspec
from msgspec import UNSET, UnsetType

Colour = tuple[float, float, float]
Precision = Literal["auto", "float32", "int8"]


def digest(*values: object) -> str:
    """32 hexadecimal digits for any values that JSON can hold. Stored keys depend on it never changing."""
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:32]


def _folder_name(readable: str, recipe: msgspec.Struct) -> str:
    return f"{re.sub(r'[^A-Za-z0-9.]+', '-', readable).strip('-.')[-60:]}-{digest(recipe)[:8]}"


class TilingRecipe(msgspec.Struct, frozen=True):
    """How patches are laid on a slide. Pixels are at `mpp` microns each."""

    mpp: float
    size_px: int
    overlap_px: int
    min_tissue: float
    keep_ink: bool
    drop_blurred: bool
    # Raised when every slide must be tiled again. That gives the grids, and all made from them, new folders.
    version: int = 1
    max_patches: int | UnsetType = UNSET

    @property
    def side_um(self) -> float:
        """A patch's side on the glass."""
        return self.mpp * self.size_px

    @property
    def name(self) -> str:
        """Its folder under tiles/."""
        overlap = f"-overlap{self.overlap_px}" if self.overlap_px else ""
        limit = f"-max{self.max_patches}" if self.max_patches else ""
        return _folder_name(f"{self.size_px}px-{self.mpp:g}mpp{overlap}{limit}", self)


class EncoderRecipe(msgspec.Struct, frozen=True):
    """How to build, feed and pool a backbone. None means: as the model's own configuration says."""

    name: str
    timm_name: str
    timm_arguments: dict[str, Any] = {}
    hub_repo: str | None = None
    # The first three are timm's networks, with weights under timm's, transformers' or CONCH's names.
    weights_layout: Literal["timm", "transformers", "conch", "transformers_model", "module"] = "timm"
    mean: Colour | None = None
    std: Colour | None = None
    input_px: int | None = 224
    # The patch is resized to this side and then cropped centrally to `input_px`.
    resize_px: int | None = None
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"
    pooling: Literal["model", "spatial_mean", "class", "class_and_mean"] = "class"
    # What a user's own module makes of fixed patches. Unset fields are not stored, and so change no folder's name.
    probe: tuple[float, ...] | UnsetType = UNSET


class FeatureRecipe(msgspec.Struct, frozen=True, tag="extracted"):
    """Which patches are encoded, and how."""

    tiling: TilingRecipe
    encoder: EncoderRecipe
    precision: Precision
    icc: bool
    # The hash of the file given with --weights (in format 1, its fingerprint). None for the published weights.
    weights_file: str | None

    @property
    def name(self) -> str:
        """Its folder under features/."""
        precision = "" if self.precision == "auto" else f"-{self.precision}"
        return _folder_name(f"{self.encoder.name}{precision}", self)


class ImportedRecipe(msgspec.Struct, frozen=True, tag="imported", omit_defaults=True):
    """Features that another tool made, with what its files say about them."""

    tool: str
    # Each is empty where the files do not state it.
    encoder: str
    patch: str
    width: int
    # From `import --name`. It keeps a cohort apart, and says nothing of the features.
    cohort: str = ""
    # One embedding of each whole slide, in place of its patches' features
    is_slide_level: bool = False

    @property
    def name(self) -> str:
        """Its folder under features/."""
        return _folder_name(f"{self.tool}-{self.encoder}-{self.cohort}", self)


AnyFeatureRecipe = FeatureRecipe | ImportedRecipe


def short_names(recipe: TilingRecipe | AnyFeatureRecipe) -> list[str]:
    """What else a user may call its folder."""
    if isinstance(recipe, TilingRecipe):
        return [f"{recipe.size_px}px", f"{recipe.mpp:g}mpp"]
    if isinstance(recipe, FeatureRecipe):
        return [recipe.encoder.name]
    return [recipe.cohort] if recipe.cohort else [recipe.encoder, recipe.tool]


def same_weights(digests: Iterable[str | None]) -> bool:
    """Format 1 stored only the first half of a `weights_digest`."""
    known = sorted(set(filter(None, digests)), key=len)
    return all(known[-1].startswith(digest) for digest in known)


def differences(old: object, new: object, field: str = "") -> Iterator[str]:
    """Name each field in which two recipes differ, with both values."""
    old, new = msgspec.to_builtins(old), msgspec.to_builtins(new)
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from differences(old.get(key), new.get(key), f"{field}.{key}".lstrip("."))
    elif msgspec.json.encode(old) != msgspec.json.encode(new):
        yield f"{field} ({old!r} against {new!r})"
