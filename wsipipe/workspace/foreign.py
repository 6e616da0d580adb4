"""Reads the feature files of CLAM, TRIDENT and STAMP, and bare tensors and arrays saved by PyTorch.

A slide's one embedding is read as a bag of one patch, which has no place.
"""

import pickle
import threading
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import h5py
import msgspec
import numpy as np
from msgspec.structs import replace

from wsipipe.encoders.storage import float16_problem, peak_of
from wsipipe.errors import SlideError
from wsipipe.recipes import ImportedRecipe
from wsipipe.user_files import unreadable

_STAMP_SIZE_UM, _STAMP_HISTORIC_STEP = 256.0, 224
_TRIDENT_SLIDE_FOLDER = "slide_features_"
_allowing_arrays = threading.Lock()  # torch has one list of what is allowed, for all threads


class ForeignFeatures(NamedTuple):
    """One file's content. `features` are float16 [N, width], and each of `places` is [N, 2]."""

    features: np.ndarray
    # "coords" in level-0 pixels, or "coords_um", or neither
    places: dict[str, np.ndarray]
    patch_size_level0: int | None = None
    patch_size_um: float | None = None


class _StampInfo(msgspec.Struct):
    microns: Annotated[float, msgspec.Meta(gt=0)] = _STAMP_SIZE_UM


@contextmanager
def _hdf5(path: Path) -> Iterator[Any]:
    try:
        with h5py.File(path, locking=False) as file:
            yield file
    except OSError as error:
        if error.errno:
            raise unreadable(path, error) from error
        raise SlideError(f"{path} is truncated or is not HDF5 ({error}). Copy or extract it again.") from error


def _text(value: object) -> str:
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return "" if text == "None" else text


def _load_tensor_or_array(path: Path) -> object:
    import torch

    load = partial(torch.load, path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    with suppress(pickle.UnpicklingError):
        return load()
    # TRIDENT saves a NumPy array. Its builder has one name in NumPy 1, and another in 2.
    build = np.empty(0).__reduce__()[0]
    builders = [(build, f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")]
    allowed: list[Any] = [*builders, np.ndarray, np.dtype, *(type(np.dtype(kind)) for kind in ("f2", "f4", "f8"))]
    with _allowing_arrays, torch.serialization.safe_globals(allowed):
        return load()


def _tensor(path: Path) -> np.ndarray:
    import torch  # slow to import, and only these files need it

    try:
        tensor = _load_tensor_or_array(path)
    except (OSError, EOFError, RuntimeError, ValueError, pickle.UnpicklingError) as error:
        raise SlideError(
            f"{path} is damaged, or holds objects that are unsafe to load. Save it with torch.save(tensor, ...)."
        ) from error
    if isinstance(tensor, np.ndarray):
        return tensor
    if not isinstance(tensor, torch.Tensor):
        raise SlideError(f"{path} holds a {type(tensor).__name__}. Save the [patches, features] tensor alone.")
    return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def _unbatched(array: np.ndarray) -> np.ndarray:
    """[patches, values]. Some published sets are stored as a batch of one: [1, patches, values]."""
    return array[0] if array.ndim == 3 and len(array) == 1 else np.atleast_2d(array)


def recipe_of_shape(source: Path | str, shape: tuple[int, ...], tool: str, encoder: str = "") -> ImportedRecipe:
    """For features of this shape, with nothing known of their patches."""
    if not shape or shape[:-2] not in ((), (1,)) or not all(shape):
        raise SlideError(
            f"{source} holds features of shape {list(shape)}. They must be [patches, features] or, of a whole slide, "
            "[features], and not empty."
        )
    return ImportedRecipe(tool, encoder, "", shape[-1], is_slide_level=len(shape) == 1)


def recipe_of(path: Path) -> ImportedRecipe | None:
    """What the file says about its features. None if it holds none, as a file of coordinates does."""
    if path.suffix.lower() == ".pt":
        return recipe_of_shape(path, _tensor(path).shape, "PyTorch")
    with _hdf5(path) as file:
        if "feats" in file:
            return _stamp_recipe(path, file)
        return _clam_or_trident_recipe(path, file) if "features" in file else None


def _stamp_recipe(path: Path, file: Any) -> ImportedRecipe:
    recipe = recipe_of_shape(path, file["feats"].shape, "STAMP", _text(file.attrs.get("extractor", "")))
    if _is_slide_level(path, file):
        return replace(recipe, encoder=_text(file.attrs.get("encoder", recipe.encoder)), is_slide_level=True)
    return replace(recipe, patch=f"{_stamp_size_um(path, file):g} µm patches")


def _clam_or_trident_recipe(path: Path, file: Any) -> ImportedRecipe:
    features = file["features"]  # each lookup opens the dataset again
    recipe = recipe_of_shape(path, features.shape, "CLAM")
    encoder = _text(features.attrs.get("encoder", ""))
    stated = file["coords"].attrs if "coords" in file else {}
    if path.parent.name.startswith(_TRIDENT_SLIDE_FOLDER):
        encoder = encoder or path.parent.name.removeprefix(_TRIDENT_SLIDE_FOLDER)
    elif "patch_size_level0" not in stated:
        return replace(recipe, tool="HDF5", encoder=encoder) if recipe.is_slide_level else recipe
    size, power, overlap = (_text(stated.get(name)) for name in ("patch_size", "target_magnification", "overlap"))
    patch = f"{size} px patches at {power}x overlapping by {overlap or 0} px" if size and power else ""
    return replace(recipe, tool="TRIDENT", encoder=encoder, patch=patch, is_slide_level=_is_slide_level(path, file))


def _is_slide_level(path: Path, file: Any) -> bool:
    return (
        file["feats" if "feats" in file else "features"].ndim == 1
        or path.parent.name.startswith(_TRIDENT_SLIDE_FOLDER)
        or _text(file.attrs.get("feat_type", "tile")) != "tile"
    )


def _stamp_states_microns(file: Any) -> bool:
    """Before version 2, `tile_size` was 224 and in pixels, as the coordinates were."""
    size, unit = file.attrs.get("tile_size"), _text(file.attrs.get("unit", ""))
    return "tile_size_um" in file.attrs or (
        size is not None and (unit == "um" or not (unit or size == _STAMP_HISTORIC_STEP))
    )


def _stamp_microns_per_unit(path: Path, file: Any, coords: np.ndarray) -> float | None:
    """None for pixels of an unknown size."""
    if _stamp_states_microns(file):
        return 1
    per_pixel = _stamp_size_um(path, file) / _STAMP_HISTORIC_STEP
    if (size := file.attrs.get("tile_size")) is not None:
        return per_pixel if size == _STAMP_HISTORIC_STEP else None
    is_on_historic_grid = round(_step(coords) or 0) == _STAMP_HISTORIC_STEP or not (coords % _STAMP_HISTORIC_STEP).any()
    return per_pixel if is_on_historic_grid else 1


def _stamp_size_um(path: Path, file: Any) -> float:
    """Version 1 states it only in an info.json beside its files."""
    if _stamp_states_microns(file):
        return float(file.attrs.get("tile_size_um", file.attrs.get("tile_size")))
    if not (info := path.with_name("info.json")).is_file():
        return _STAMP_SIZE_UM
    try:
        return msgspec.json.decode(info.read_bytes(), type=_StampInfo, strict=False).microns
    except msgspec.DecodeError as error:
        raise SlideError(f"{info} does not give the patches' size in microns ({error}). Copy it again.") from error


def _step(coords: np.ndarray) -> float | None:
    """The commonest distance between neighbours in a row or column."""
    steps = []
    for along, across in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, across))
        steps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    values, counts = np.unique((found := np.concatenate(steps).round(1))[found > 0], return_counts=True)
    return float(values[counts.argmax()]) if len(values) else None


def _clam_patch_size(patches_path: Path | None) -> int | None:
    if patches_path is None:
        return None
    with _hdf5(patches_path) as file:
        stated = file["coords"].attrs if "coords" in file else {}
        return int(stated["patch_size"]) * int(np.ravel(stated["downsample"])[0]) if "downsample" in stated else None


def as_float16(path: Path | str, features: np.ndarray) -> np.ndarray:
    """[patches, width]. `path` names their source in the error for values that float16 cannot hold."""
    problem = float16_problem(peak_of(features) if features.dtype.kind in "fiub" else np.nan)
    if problem:
        raise SlideError(f"{path} has {problem}. Extract them again, or rescale them.")
    return np.ascontiguousarray(_unbatched(features), np.float16)


def read_foreign(path: Path, patches_path: Path | None) -> ForeignFeatures:
    """`patches_path` is CLAM's file of coordinates for the slide, which alone states the patch size."""
    if path.suffix.lower() == ".pt":
        return ForeignFeatures(as_float16(path, _tensor(path)), {})
    with _hdf5(path) as file:
        features = as_float16(path, file["feats" if "feats" in file else "features"][()])
        if "coords" not in file or _is_slide_level(path, file):
            return ForeignFeatures(features, {})
        coords = _unbatched(np.asarray(file["coords"], float))
        if coords.shape != (len(features), 2) or not np.isfinite(coords).all():
            raise SlideError(
                f"{path} has {len(features):,} patches but coords of shape {coords.shape}. Extract it again."
            )
        if "feats" in file:
            if (scale := _stamp_microns_per_unit(path, file, coords)) is None:
                return ForeignFeatures(features, {})
            return ForeignFeatures(features, {"coords_um": coords * scale}, patch_size_um=_stamp_size_um(path, file))
        size_px = (
            _text(file["coords"].attrs.get("patch_size_level0")) or _clam_patch_size(patches_path) or _step(coords)
        )
        return ForeignFeatures(
            features, {"coords": coords.round().astype(np.int64)}, round(float(size_px)) if size_px else None
        )
