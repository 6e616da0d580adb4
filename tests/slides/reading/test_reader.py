import gc
from collections import Counter
from pathlib import Path

import numpy as np
import openslide
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.made_slides import APERIO, GENERIC, JPEG_2000, Style, damage_tiles, position_coded, textured, write_slide
from tests.shared_data import DATA, needs_shared
from wsipipe import open_slide
from wsipipe.slides.formats.tiff_file import TiffImage
from wsipipe.slides.overview import read_region, read_tissue_overview
from wsipipe.slides.reading.jpeg_plane import JpegPlane
from wsipipe.slides.reading.windows import read_blocks

STYLES = {"aperio": APERIO, "generic": GENERIC, "jpeg2000": JPEG_2000, "large tiles": Style(False, "ycbcr", 512)}


def by_openslide(path, x, y, side):
    region = openslide.OpenSlide(path).read_region((int(x), int(y)), 0, (side, side))
    return np.asarray(Image.alpha_composite(Image.new("RGBA", region.size, "white"), region))[..., :3]


def blocks(slide, coords, side, threads=1):
    return list(read_blocks(slide.plan_patches(np.array(coords), side, side), threads))


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder, pixels = tmp_path_factory.mktemp("reader"), textured(1027, 2051)
    made = {name: write_slide(folder / f"{name}.tif", pixels, style) for name, style in STYLES.items()}
    return made | {"sparse": write_slide(folder / "sparse.tif", pixels, GENERIC, missing=(*range(9), 12))}


@given(
    st.sampled_from([*STYLES, "sparse"]),
    st.lists(st.tuples(st.integers(-300, 2200), st.integers(-300, 1200)), min_size=1, max_size=5),
    st.integers(1, 400),
)
def test_level_0_pixels_equal_openslides_with_white_outside(paths, name, corners, side):
    found = open_slide(paths[name]).read_patches(np.array(corners), side)
    for patch, (x, y) in zip(found, corners, strict=True):
        np.testing.assert_array_equal(patch, by_openslide(paths[name], x, y, side))


def test_at_full_size_jpeg_is_read_directly_and_jpeg_2000_is_not(paths):
    direct = {name for name, path in paths.items() if isinstance(next(open_slide(path).planes(1)), JpegPlane)}
    assert direct == {"aperio", "generic", "large tiles", "sparse"}


@pytest.mark.parametrize("name", STYLES)
def test_reduced_reads_match_averaged_level_0(paths, name):
    found = open_slide(paths[name]).read_patches(np.array([[512, 256]]), 512, 256)[0]
    expected = by_openslide(paths[name], 512, 256, 512).reshape(256, 2, 256, 2, 3).mean((1, 3))
    assert np.abs(found - expected).mean() < 1


def test_a_level_of_4_009_serves_a_request_for_4(paths):
    plane = next(open_slide(paths["generic"]).planes(4))
    assert (plane.reduction, round(plane.downsample, 3)) == (1, 4.009)


def test_overlapping_patches_decode_each_tile_once_and_threads_change_nothing(paths, monkeypatch):
    slide = open_slide(paths["aperio"])
    coords = np.array([(x, y) for y in range(0, 700, 64) for x in range(0, 1700, 64)])
    alone, decoded, read_run = slide.read_patches(coords, 256, threads=1), Counter(), JpegPlane.read_run

    def counting(plane, row, column, count):
        decoded.update((row, column + step) for step in range(count))
        return read_run(plane, row, column, count)

    monkeypatch.setattr(JpegPlane, "read_run", counting)
    np.testing.assert_array_equal(slide.read_patches(coords, 256, threads=8), alone)
    assert set(decoded.values()) == {1}


def test_openslide_takes_over_when_direct_tiles_differ(paths, monkeypatch):
    read_segments = TiffImage.read_segments
    monkeypatch.setattr(TiffImage, "read_segments", lambda image, first, count: read_segments(image, first // 2, count))
    slide = open_slide(paths["aperio"])
    assert not isinstance(next(slide.planes(1)), JpegPlane)
    np.testing.assert_array_equal(
        slide.read_patches(np.array([[700, 500]]), 256)[0], by_openslide(slide.path, 700, 500, 256)
    )


@pytest.mark.parametrize("style", [GENERIC, JPEG_2000])
def test_one_damaged_tile_marks_only_the_patches_on_it(tmp_path, style):
    path = write_slide(tmp_path / "a.tif", textured(1024, 1024), style)
    damage_tiles(path, [5])
    coords = [(x, y) for y in range(0, 769, 128) for x in range(0, 769, 128)]
    damaged = {
        coords[index] for block in blocks(open_slide(path), coords, 256, 4) for index in block.indices[block.damaged]
    }
    assert damaged == {(x, y) for x in (128, 256, 384) for y in (128, 256, 384)}


def test_half_a_tile_is_damage_and_not_grey(tmp_path):
    path = write_slide(tmp_path / "a.tif", textured(512, 1024), GENERIC)
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        counts = list(tiff.pages[0].databytecounts)
        tiff.pages[0].tags["TileByteCounts"].overwrite([counts[0], counts[1] // 2, *counts[2:]])
    (block,) = blocks(open_slide(path), [(0, 0), (256, 0), (512, 0)], 256)
    assert block.damaged.tolist() == [False, True, False]


def test_a_damaged_overview_tile_is_read_from_the_finer_level(tmp_path):
    path = write_slide(tmp_path / "a.svs", textured(1024, 2048))
    whole = read_tissue_overview(open_slide(path), 0.5, 1).pixels
    damage_tiles(path, [0], page=1)
    mended = read_tissue_overview(open_slide(path), 0.5, 1)
    assert mended.damaged_share == 0
    assert np.abs(mended.pixels.astype(int) - whole).mean() < 2


def test_bounds_follow_the_scanned_area(paths):
    assert open_slide(paths["sparse"]).bounds_px == (0, 256, 2051, 771)


@pytest.mark.parametrize("downsample", [1, 2.7, 4, 11.3])
def test_a_region_at_any_scale_shows_the_right_place(tmp_path, downsample):
    pixels = np.full((1500, 2300, 3), 240, np.uint8)
    pixels[1200:1300, 2000:2100] = 20
    region = read_region(open_slide(write_slide(tmp_path / "a.svs", pixels)), (300, 100, 2000, 1400), downsample, 2)
    darkness = (230 - region[..., 1].astype(float)).clip(0)
    centre = [(darkness * (axis + 0.5)).sum() / darkness.sum() * downsample for axis in np.indices(darkness.shape)]
    assert centre == pytest.approx([1150, 1750], abs=max(1, downsample / 2))


def test_philips_levels_are_read_directly_with_openslides_sizes(tmp_path):
    def attribute(name, value):
        return f'<Attribute Name="{name}">{value}</Attribute>'

    def spacing(mm):
        return attribute("DICOM_PIXEL_SPACING", f"&quot;{mm}&quot; &quot;{mm}&quot;")

    levels = "".join(
        f'<DataObject ObjectType="PixelDataRepresentation">{spacing(mm)}</DataObject>' for mm in (5e-4, 2e-3)
    )
    image = attribute("PIM_DP_IMAGE_TYPE", "WSI") + spacing(5e-4)
    image += attribute("PIIM_PIXEL_DATA_REPRESENTATION_SEQUENCE", f"<Array>{levels}</Array>")
    images = attribute(
        "PIM_DP_SCANNED_IMAGES", f'<Array><DataObject ObjectType="DPScannedImage">{image}</DataObject></Array>'
    )
    path = write_slide(
        tmp_path / "a.tiff",
        position_coded(1024, 2048),
        GENERIC,
        missing=[3],
        software="Philips DP v1.0",
        description="to come",
    )
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        tiff.pages[0].tags["ImageDescription"].overwrite(f'<DataObject ObjectType="DPUfsImport">{images}</DataObject>')
    slide = open_slide(path)
    assert (slide.scanner, slide.mpp, type(next(slide.planes(4)))) == ("philips", 0.5, JpegPlane)
    np.testing.assert_array_equal(slide.read_patches(np.array([[700, 100]]), 300)[0], by_openslide(path, 700, 100, 300))


@pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="needs /proc")
def test_files_are_closed_with_their_slide(paths):
    gc.collect()
    before = len(list(Path("/proc/self/fd").iterdir()))
    for _ in range(30):
        open_slide(paths["aperio"]).read_patches(np.array([[0, 0]]), 64)
    assert len(list(Path("/proc/self/fd").iterdir())) <= before + 2


@needs_shared
@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "TCGA-CR-7395-01A-01-TS1.svs"])
def test_real_slides_equal_openslide(name):
    slide = open_slide(DATA / "slides" / name)
    x, y = (side // 2 - 300 for side in slide.size_px)
    np.testing.assert_array_equal(slide.read_patches(np.array([[x, y]]), 700)[0], by_openslide(slide.path, x, y, 700))


def test_openslide_paints_a_level_at_a_fraction_of_a_pixel_without_gaps(tmp_path):
    """With a faulty pixman, such reads have blank blocks."""
    pixels = position_coded(1027, 2051)
    slide = open_slide(write_slide(tmp_path / "a.svs", pixels, JPEG_2000))
    patch = slide.read_patches(np.array([[801, 203]]), 800, 200)[0]
    assert np.abs(patch.astype(int) - pixels[205:1005:4, 803:1603:4]).max() < 20
