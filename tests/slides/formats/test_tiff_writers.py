"""TIFFs laid out as Bio-Formats, libvips, raw2ometiff and ImageJ write them."""

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import wsipipe
from tests.made_slides import GENERIC, Style, section, textured, write_slide
from tests.outputs import arrays
from wsipipe import SlideError, open_slide
from wsipipe.slides.overview import read_region

PIXELS = section(512, 768, margin=60)
PLANES = np.moveaxis(PIXELS, -1, 0)
YCBCR = cv2.cvtColor(PIXELS, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
TILED = {"tile": (256, 256), "resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
HALF_MICRON = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
OME_WITHOUT_PAGES = (
    '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06"><Image ID="Image:0"><Pixels DimensionOrder="XYCZT" '
    'SizeC="3" SizeT="1" SizeZ="1" SizeX="768" SizeY="512" Type="uint8" PhysicalSizeX="0.5"/></Image></OME>'
)


def retag(path, **values):
    with tifffile.TiffFile(path, mode="r+b") as tiff:
        for name, value in values.items():
            tiff.pages[0].tags[name].overwrite(value)


def jpeg_2000(path, pixels, code, **options):
    corners = [(y, x) for y in range(0, len(pixels), 256) for x in range(0, pixels.shape[1], 256)]
    tiles = (imagecodecs.jpeg2k_encode(pixels[y : y + 256, x : x + 256].copy(), codecformat="j2k") for y, x in corners)
    tifffile.imwrite(path, tiles, shape=pixels.shape, dtype="u1", compression=code, metadata=None, **TILED, **options)


def libvips_jpeg_2000(path):
    jpeg_2000(path, YCBCR, 33004)
    converted_again = cv2.cvtColor(YCBCR[::2, ::2].copy(), cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]]
    jpeg_2000(path, converted_again, 33004, append=True, subfiletype=1)


def bioformats_jpeg(path):
    options = {"planarconfig": "separate", "compression": "jpeg", "software": "OME Bio-Formats 7.3.1"}
    tifffile.imwrite(path, PLANES, photometric="rgb", ome=True, **options, **TILED)
    retag(path, PhotometricInterpretation=6)


def jfif_under_an_rgb_tag(path):
    write_slide(path, PIXELS, GENERIC, downsamples=(1,))
    retag(path, PhotometricInterpretation=2)


def channels(path, planes, axes="CYX", **metadata):
    tifffile.imwrite(path, planes, photometric="minisblack", ome=True, metadata={"axes": axes, **metadata}, **TILED)


def imagej(path, pixels, **metadata):
    tifffile.imwrite(path, pixels, imagej=True, resolution=(2, 2), metadata=metadata)


def palette(path):
    indexed = Image.fromarray(PIXELS).quantize()
    table = np.reshape(indexed.getpalette(), (256, 3)).T.astype("u2") * 257
    tifffile.imwrite(path, np.asarray(indexed), colormap=table, **TILED)


WRITERS = {
    **{
        codec: lambda path, codec=codec: tifffile.imwrite(path, PIXELS, compression=codec, metadata=None, **TILED)
        for codec in ("zstd", "lzma", "webp", "png", "jpeg2000", "jpegxl", "jpegxr", "lerc", "packbits")
    },
    "libvips jpeg 2000": libvips_jpeg_2000,
    "libvips jpeg 2000 in rgb": lambda path: jpeg_2000(path, PIXELS, 33004),
    "bio-formats jpeg 2000": lambda path: jpeg_2000(path, PIXELS, 33003, software="OME Bio-Formats 7.3.1"),
    "aperio 33003": lambda path: jpeg_2000(path, YCBCR, 33003, description="Aperio Image Library|MPP = 0.5"),
    "bio-formats jpeg planes": bioformats_jpeg,
    "jfif under an rgb tag": jfif_under_an_rgb_tag,
    "ycbcr without jpeg": lambda path: tifffile.imwrite(path, YCBCR, photometric="ycbcr", ome=True, **TILED),
    "tiled planes": lambda path: tifffile.imwrite(path, PLANES, photometric="rgb", compression="lzw", **TILED),
    "raw2ometiff": lambda path: channels(path, PLANES),
    "channels named": lambda path: channels(path, PLANES[::-1], Channel={"Name": ["Blue", "Green", "Red"]}),
    "channels coloured": lambda path: channels(path, PLANES[::-1], Channel={"Color": [65535, 16711935, -16776961]}),
    "channels of a z-stack": lambda path: channels(path, np.stack([PLANES, 0 * PLANES], 1), "CZYX"),
    "pyvips channels": lambda path: tifffile.imwrite(
        path, PLANES, photometric="minisblack", description=OME_WITHOUT_PAGES, metadata=None, tile=(256, 256)
    ),
    "imagej": lambda path: imagej(path, PIXELS, unit="\\u00B5m"),
    "imagej composite": lambda path: imagej(path, PLANES, unit="micron", axes="CYX", mode="composite"),
    "palette": palette,
    "mpp in the description": lambda path: tifffile.imwrite(path, PIXELS, metadata={"mpp": 0.5}, tile=(256, 256)),
    "nanometres": lambda path: tifffile.imwrite(
        path, PIXELS, ome=True, metadata={"PhysicalSizeX": 500, "PhysicalSizeXUnit": "nm"}
    ),
    "aperio with only tags": lambda path: write_slide(
        path, PIXELS, Style(True, "rgb", 256), None, **dict(list(TILED.items())[1:])
    ),
}


@pytest.mark.parametrize("name", WRITERS)
def test_colours_and_resolution_are_read_right_at_every_scale(tmp_path, name):
    WRITERS[name](tmp_path / "a.tif")
    slide = open_slide(tmp_path / "a.tif")
    assert slide.mpp == pytest.approx(0.5)
    for downsample in (1, 4):
        expected = cv2.resize(PIXELS, None, fx=1 / downsample, fy=1 / downsample, interpolation=cv2.INTER_AREA)
        assert np.abs(read_region(slide, slide.bounds_px, downsample, 1) - expected.astype(int)).mean() < 3


def blank_index(path, page=0):
    write_slide(path, PIXELS, GENERIC)
    with tifffile.TiffFile(path) as tiff:
        offset, count = tiff.pages[page].offset, len(tiff.pages[page].tags)
    with path.open("r+b") as file:
        file.seek(offset + 2)
        file.write(bytes(12 * count))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: tifffile.imwrite(path, PIXELS.astype("u2"), **TILED), "3 channels of 16 bits"),
        (lambda path: tifffile.imwrite(path, PLANES[0], **TILED), "1 channel of 8 bits"),
        (lambda path: channels(path, np.stack([*PLANES, PLANES[0]])), "4 channels of 8 bits"),
        (lambda path: tifffile.imwrite(path, PIXELS, photometric="cielab", **TILED), r"colour space \(CIELAB"),
        (blank_index, "is damaged: the index of an image is blank"),
        (lambda path: path.write_bytes(b"II*\0\x08\0\0\0" + bytes(5000)), "damaged|truncated"),
    ],
)
def test_what_cannot_be_read_is_refused_with_its_true_cause(tmp_path, write, cause):
    write(tmp_path / "a.tif")
    with pytest.raises(SlideError, match=cause):
        open_slide(tmp_path / "a.tif")


def test_a_blank_index_of_a_smaller_level_costs_only_that_level(tmp_path):
    blank_index(tmp_path / "a.tif", page=1)
    assert open_slide(tmp_path / "a.tif").size_px == (768, 512)


SCENES = [section(1024, 1280, 1), section(1000, 900, 2)]
LABEL = textured(1100, 1400, colour=(40, 220, 40))


def ome_scenes(path):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        for name, image in zip(("label image", "a", "b"), (LABEL, *SCENES), strict=True):
            tiff.write(image, tile=(256, 256), subifds=1, metadata=HALF_MICRON | {"Name": name})
            tiff.write(image[::4, ::4], tile=(256, 256), subfiletype=1)


def plain_scenes(path):
    for image in SCENES:
        tifffile.imwrite(path, image, append=True, metadata=None, **TILED)


def zarr_scenes(path):
    axes = [{"name": "c"}, *({"name": name, "unit": "micrometer"} for name in "yx")]
    datasets = [{"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 0.5, 0.5]}]}]
    for number, (name, image) in enumerate(zip(("overview", "a", "b"), (LABEL, *SCENES), strict=True)):
        attributes = {"multiscales": [{"name": name, "axes": axes, "datasets": datasets}]}
        group = zarr.create_group(path / str(number), zarr_format=2, attributes=attributes)
        group.create_array("0", data=np.moveaxis(image, -1, 0), chunks=(1, 256, 256))


@pytest.mark.parametrize(
    ("name", "write"), [("a.ome.tif", ome_scenes), ("a.tif", plain_scenes), ("a.zarr", zarr_scenes)]
)
def test_every_scene_is_tiled_and_no_label(here, name, write):
    write(here / name)
    for number, image in enumerate(SCENES):
        write_slide(here / f"{number}.svs", image)
    outcome = wsipipe.tile(here)
    both, first, second = (arrays(outcome.path / f"{slide_id}.h5")["coords"].tolist() for slide_id in "a01")
    assert both == first + [[x, y + 4096] for x, y in second]
    np.testing.assert_array_equal(open_slide(name).read_patches(np.array([[0, 4096]]), 900)[0], SCENES[1][:900])
    assert any("2 scenes are stacked" in line for line in outcome.lines)


def test_a_pyramid_that_is_stored_as_separate_images_is_one_scene(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.ome.tif") as tiff:
        tiff.write(PIXELS, tile=(256, 256), metadata=HALF_MICRON)
        tiff.write(PIXELS[::4, ::4], tile=(256, 256))
    slide = open_slide(tmp_path / "a.ome.tif")
    assert (slide.size_px, slide.doubts, next(slide.planes(4)).reduction) == ((768, 512), (), 1)
