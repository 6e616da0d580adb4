"""Half-size decoding, against Pillow's decoder and OpenSlide's pixels."""

import io

import cv2
import imagecodecs
import numpy as np
import openslide
import pytest
import tifffile
from PIL import Image

from tests.made_slides import JPEG_2000, damage_tiles, textured, write_slide
from tests.shared_data import DATA, needs_shared
from wsipipe import open_slide
from wsipipe.slides.reading.jpeg2000_plane import Jpeg2000Plane
from wsipipe.slides.reading.jpeg2000_stream import halved
from wsipipe.slides.reading.windows import read_blocks

PIXELS = textured(512, 1024)
LAYERS = {"quality_layers": [40, 20, 10]}


def encoded(pixels, **options):
    Image.fromarray(pixels).save(stream := io.BytesIO(), "JPEG2000", **{"no_jp2": True} | options)
    return stream.getvalue()


def aperio(path, tiles, compression=33005):
    tags = {"shape": PIXELS.shape, "dtype": "uint8", "tile": (256, 256), "photometric": "rgb", "metadata": None}
    tifffile.imwrite(path, iter(tiles), compression=compression, description="Aperio Image Library\nmade", **tags)
    return path


def tiles_of(pixels):
    return [np.ascontiguousarray(pixels[y : y + 256, x : x + 256]) for y in (0, 256) for x in range(0, 1024, 256)]


def halves(path):
    slide = open_slide(path)
    found = slide.read_patches([(0, 0), (512, 0)], 512, 256)
    expected = np.asarray(openslide.OpenSlide(path).read_region((0, 0), 0, (1024, 512)))[..., :3]
    error = np.abs(np.hstack(found) - expected.reshape(256, 2, 512, 2, 3).mean((1, 3))).mean()
    return isinstance(next(slide.planes(2, by_wavelets=True)), Jpeg2000Plane), error


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"irreversible": True, "mct": 1},
        {"progression": "RLCP", **LAYERS},
        {"no_jp2": False},
        {"progression": "RPCL", "precinct_size": (128, 128), "codeblock_size": (16, 16), **LAYERS},
    ],
)
def test_a_halved_stream_decodes_to_what_pillow_reduces_it_to(options):
    image = Image.open(io.BytesIO(tile := encoded(PIXELS[:256, :256], **options)))
    image.reduce = 1
    image.load()
    np.testing.assert_array_equal(imagecodecs.jpeg2k_decode(halved(tile).stream), np.asarray(image))


@pytest.mark.parametrize(
    "options", [LAYERS, {"progression": "CPRL"}, {"num_resolutions": 1}, {"tile_size": (128, 128)}]
)
def test_tiles_that_cannot_be_halved_are_read_whole(tmp_path, options):
    tiles = [encoded(tile, **options) for tile in tiles_of(PIXELS)]
    is_fast, error = halves(aperio(tmp_path / "a.svs", tiles))
    assert not is_fast and error < 0.3
    among_others = [encoded(tile) for tile in tiles_of(PIXELS)]
    among_others[3] = tiles[3]
    assert halves(aperio(tmp_path / "b.svs", among_others))[1] < 1


def test_rgb_and_ycbcr_tiles_both_give_openslides_colours(tmp_path):
    as_ycbcr = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    for pixels, compression in ((PIXELS, 33005), (as_ycbcr, 33003)):
        is_fast, error = halves(aperio(tmp_path / f"{compression}.svs", map(encoded, tiles_of(pixels)), compression))
        assert is_fast and error < 1


def test_a_damaged_and_a_short_tile_mark_their_patches(tmp_path):
    path = write_slide(tmp_path / "a.svs", textured(512, 2048), JPEG_2000)
    damage_tiles(path, [2])
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        counts = list(tiff.pages[0].databytecounts)
        counts[6] //= 2
        tiff.pages[0].tags["TileByteCounts"].overwrite(counts)
    coords = np.array([(x, 0) for x in range(0, 2048, 512)])
    (block,) = read_blocks(open_slide(path).plan_patches(coords, 512, 256), 1)
    assert block.damaged.tolist() == [False, True, False, True]


@needs_shared
def test_a_real_scanners_tiles_are_halved():
    slide = open_slide(DATA / "slides/TCGA-CR-7395-01A-01-TS1.svs")
    stored_half, from_level_0 = slide.planes(2, by_wavelets=True)
    assert isinstance(from_level_0, Jpeg2000Plane)
    assert (
        cv2.absdiff(
            from_level_0.read_run(2, 2, 2).pixels.reshape(128, -1),
            stored_half.read_run(1, 1, 1).pixels[:128].reshape(128, -1),
        ).mean()
        < 8
    )
