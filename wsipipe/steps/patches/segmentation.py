"""One slide's tissue and patch grid, with their preview and outline."""

import logging
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from wsipipe.errors import SlideError
from wsipipe.names import as_system
from wsipipe.recipes import TilingRecipe
from wsipipe.slides.focus import MIN_SHARPNESS, sharpness
from wsipipe.slides.grid import footprint, patches_on_tissue
from wsipipe.slides.overview import read_tissue_overview
from wsipipe.slides.reading.windows import read_blocks
from wsipipe.slides.sampling import sample_in_blocks
from wsipipe.slides.slide import Slide
from wsipipe.slides.tissue.detection import find_tissue
from wsipipe.slides.tissue.regions import apply_regions, outline_geojson, restricts_tissue
from wsipipe.views.preview import draw_preview
from wsipipe.workspace.arrays import checksum
from wsipipe.workspace.files import write_bytes
from wsipipe.workspace.freshness import KnownSlide
from wsipipe.workspace.headers import GridHeader
from wsipipe.workspace.records import SlideRecord
from wsipipe.workspace.result_folder import grid_results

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


def _file_doubts(slide: Slide, mpp_source: str, damaged_share: float) -> list[str]:
    doubts = [slide.resolution.doubt] if slide.resolution.doubt and mpp_source != "sheet" else []
    doubts += slide.doubts
    if damaged_share:
        doubts.append(f"{damaged_share:.2%} of the scan is damaged and left out")
    return doubts


def segment(known: KnownSlide, recipe: TilingRecipe, slide: Slide, threads: int) -> GridHeader:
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
    cut_share = None
    if record.regions:
        from wsipipe.slides.tissue.annotations import read_annotations  # shapely is slow to import

        path = workspace.regions_folder / as_system(record.regions)
        areas = read_annotations(path, overview.origin_px, slide.px_from_nm)
        if not areas:
            log.warning("%s has no areas, so all of %s is tiled.", Path(record.regions).name, record.slide_id)
        mask = apply_regions(mask, areas, *place)
        if any(map(restricts_tissue, areas)):
            uncut = apply_regions(tissue.mask, [area for area in areas if not restricts_tissue(area)], *place)
            cut_share = 1 - int(np.count_nonzero(mask)) / max(1, int(np.count_nonzero(uncut)))
    ink = tissue.ink & ~mask
    coords = patches_on_tissue(mask, ink, *place, patch, recipe.min_tissue, MAX_PATCHES)
    if len(coords) > MAX_PATCHES:
        raise _too_many_patches(slide)
    if recipe.max_patches:
        coords = sample_in_blocks(coords, patch.stride_px, recipe.max_patches)
    found = len(coords)
    if recipe.drop_blurred:
        coords = coords[_in_focus(slide, coords, patch.size_px, recipe, threads)]
        slide.require_unchanged()
    known.update(replace(record, overview_hash=checksum(overview.pixels)))

    file_doubts = _file_doubts(slide, mpp_source, overview.damaged_share)
    pixel_mm2 = (mpp * overview.downsample / 1000) ** 2
    grids = grid_results(workspace.folder(recipe))
    header = GridHeader(
        key=record.key(grids.folder),
        patch_count=len(coords),
        patch_size_level0=patch.size_px,
        mpp=mpp,
        mpp_source=mpp_source,
        tissue_mm2=int(np.count_nonzero(mask)) * pixel_mm2,
        ink_mm2=int(np.count_nonzero(ink)) * pixel_mm2,
        blurred_patches=found - len(coords),
        doubt=1.0 if file_doubts else float(tissue.doubt),
        doubts=(*file_doubts, *tissue.doubts),
        file_doubt_count=len(file_doubts),
        cut_share=cut_share,
    )
    corners = (coords - overview.origin_px) / overview.downsample
    preview = draw_preview(overview.pixels, mask, ink, corners, patch.size_px / overview.downsample)
    write_bytes(grids.path(record.slide_id, ".jpg"), preview)
    write_bytes(grids.path(record.slide_id, ".geojson"), outline_geojson(mask, *place, overview.origin_px))
    grids.write(record.slide_id, header, {"coords": coords})
    return header
