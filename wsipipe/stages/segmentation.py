"""One slide's tissue and patch grid, with their preview and outline."""

import logging
from pathlib import Path

import cv2
import numpy as np
from msgspec.structs import replace

from wsipipe.errors import SlideError
from wsipipe.names import as_system
from wsipipe.recipes import TilingRecipe
from wsipipe.slides.focus import MIN_SHARPNESS, sharpness
from wsipipe.slides.grid import footprint, patches_on_tissue
from wsipipe.slides.overview import read_tissue_overview
from wsipipe.slides.regions import apply_regions, outline_geojson
from wsipipe.slides.slide import Slide, resizer
from wsipipe.slides.tissue import find_tissue
from wsipipe.slides.windows import read_blocks
from wsipipe.stages.freshness import KnownSlide
from wsipipe.views.preview import draw_preview
from wsipipe.workspace.arrays import checksum, read_arrays
from wsipipe.workspace.files import atomic, write_bytes
from wsipipe.workspace.records import SlideRecord, TileHeader
from wsipipe.workspace.results import tile_results

log = logging.getLogger(__name__)

MAX_PATCHES = 2_000_000
MAX_DAMAGED_SHARE = 0.05
_MAX_UPSAMPLING = 1.5


def _usable_mpp(slide: Slide, record: SlideRecord, recipe: TilingRecipe) -> float:
    mpp, source = record.resolution
    if mpp is None:
        cause = slide.resolution.doubt or "it states no usable pixel size or objective"
        raise SlideError(
            f"{slide.path} has no resolution: {cause}. "
            "Give its microns per pixel with --slide-mpp, or for each slide with --mpp-sheet."
        )
    if mpp > _MAX_UPSAMPLING * recipe.mpp:
        raise SlideError(
            f"{slide.path} was scanned at {mpp:.3g} µm/px (from: {source}), too coarse for patches at {recipe.mpp:g}. "
            "Use a larger --mpp or, if that value is wrong, correct it with --mpp-sheet."
        )
    return mpp


def _too_many_patches(slide: Slide) -> SlideError:
    return SlideError(
        f"{slide.path} would give over {MAX_PATCHES:,} patches, which is the limit. "
        "Check its resolution, or use a larger --size or less --overlap."
    )


def _in_focus(slide: Slide, coords: np.ndarray, size_level0_px: int, recipe: TilingRecipe, threads: int) -> np.ndarray:
    def score(patches: np.ndarray) -> np.ndarray:
        return sharpness(patches, recipe.side_um / patches.shape[1])

    sharp = np.zeros(len(coords), bool)
    for block in read_blocks(slide.plan_patches(coords, size_level0_px, recipe.size_px, score), threads):
        sharp[block.indices] = block.pixels >= MIN_SHARPNESS
    return sharp


def segment(known: KnownSlide, recipe: TilingRecipe, slide: Slide, threads: int) -> TileHeader:
    """Write the slide's coordinates, preview and outline. A slide without tissue gets them too, empty."""
    workspace, record = known.workspace, known.record
    mpp, mpp_source = _usable_mpp(slide, record, recipe), record.resolution[1]
    patch = footprint(recipe, mpp)
    overview = read_tissue_overview(slide, mpp, threads)
    slide.require_unchanged()
    if overview.damaged_share > MAX_DAMAGED_SHARE:
        raise SlideError(
            f"{slide.path} is damaged: {overview.damaged_share:.0%} of it cannot be decoded. Copy it again."
        )
    try:
        tissue = find_tissue(overview.pixels, mpp * overview.downsample, overview.scanned, keep_ink=recipe.keep_ink)
    except SlideError as error:
        raise SlideError(f"{slide.path}: {error}") from error
    mask, place = tissue.mask, (overview.origin_px, overview.downsample)
    if record.regions:
        from wsipipe.slides.annotations import read_annotations  # shapely is slow to import

        areas = read_annotations(workspace.regions_folder / as_system(record.regions), overview.origin_px)
        if not areas:
            log.warning("%s has no areas, so all of %s is tiled.", Path(record.regions).name, record.slide_id)
        mask = apply_regions(mask, areas, *place)
    ink = tissue.ink & ~mask
    coords = patches_on_tissue(mask, ink, *place, patch, recipe.min_tissue, MAX_PATCHES)
    if (found := len(coords)) > MAX_PATCHES:
        raise _too_many_patches(slide)
    if recipe.drop_blurred:
        coords = coords[_in_focus(slide, coords, patch.size_px, recipe, threads)]
        slide.require_unchanged()
    known.update(replace(record, overview_hash=checksum(overview.pixels)))

    others = [slide.resolution.doubt] if slide.resolution.doubt and mpp_source != "sheet" else []
    others += slide.doubts
    others += [f"{overview.damaged_share:.2%} of the scan is damaged and left out"] * (overview.damaged_share > 0)
    pixel_mm2 = (mpp * overview.downsample / 1000) ** 2
    tiles = tile_results(workspace.folder(recipe))
    header = TileHeader(
        key=record.key(tiles.folder),
        patch_count=len(coords),
        patch_size_level0=patch.size_px,
        mpp=mpp,
        mpp_source=mpp_source,
        tissue_mm2=int(np.count_nonzero(mask)) * pixel_mm2,
        ink_mm2=int(np.count_nonzero(ink)) * pixel_mm2,
        blurred_patches=found - len(coords),
        doubt=1.0 if others else float(tissue.doubt),
        doubts=(*others, *tissue.doubts),
        file_doubt_count=len(others),
    )
    corners = (coords - overview.origin_px) / overview.downsample
    preview = draw_preview(overview.pixels, mask, ink, corners, patch.size_px / overview.downsample)
    write_bytes(tiles.path(record.slide_id, ".jpg"), preview)
    write_bytes(tiles.path(record.slide_id, ".geojson"), outline_geojson(mask, *place, overview.origin_px))
    tiles.write(record.slide_id, header, {"coords": coords})
    return header


def export_patches(
    slide: Slide, coords_path: Path, header: TileHeader, size_px: int, folder: Path, threads: int
) -> None:
    coords = read_arrays(coords_path, "coords")["coords"]
    resize = resizer(size_px)

    def encode(patches: np.ndarray) -> np.ndarray:
        encoded = np.empty(len(patches), object)
        for i, patch in enumerate(resize(patches)):
            encoded[i] = cv2.imencode(".png", patch[..., ::-1])[1]
        return encoded

    with atomic(folder) as temporary:
        temporary.mkdir()
        for block in read_blocks(slide.plan_patches(coords, header.patch_size_level0 or 0, size_px, encode), threads):
            whole = ~block.damaged
            for (x, y), png in zip(coords[block.indices[whole]], block.pixels[whole], strict=True):
                (temporary / f"x{x}_y{y}.png").write_bytes(png)
        slide.require_unchanged()
        (temporary / f".{header.key}").touch()
