import gzip
import struct
import tracemalloc

import numpy as np
import openslide
import pydicom
import pytest
import tifffile
import zarr
from PIL import Image
from pydicom import uid

from tests.made_slides import APERIO, GENERIC, encode_tile, textured, write_levels, write_slide
from tests.shared_data import DATA, needs_shared
from wsipipe import SlideError, open_slide
from wsipipe.slides.discovery import find_slides, listed_slide, member_files
from wsipipe.slides.overview import read_tissue_overview

PIXELS = textured(700, 900)


def ome_tiff(path):
    with tifffile.TiffWriter(path, ome=True) as tiff:
        options = {"tile": (256, 256), "compression": "zlib", "photometric": "rgb"}
        tiff.write(PIXELS, subifds=1, metadata={"PhysicalSizeX": 0.25, "PhysicalSizeY": 0.25}, **options)
        tiff.write(PIXELS[::4, ::4], subfiletype=1, **options)


def ome_zarr(path, version):
    axes = [{"name": "c", "type": "channel"}, *({"name": name, "type": "space", "unit": "nanometer"} for name in "yx")]
    scale = [{"type": "scale", "scale": [1, 250, 250]}]
    image = {"multiscales": [{"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": scale}]}]}
    group = zarr.create_group(path, zarr_format=version, attributes=image if version == 2 else {"ome": image})
    group.create_array("0", data=PIXELS.transpose(2, 0, 1), chunks=(1, 256, 256))


def dicom_level(path, series, pixels, mpp):
    """One uncompressed frame of a whole-slide series."""
    data = pydicom.Dataset()
    data.SOPClassUID, data.SOPInstanceUID = uid.VLWholeSlideMicroscopyImageStorage, uid.generate_uid()
    data.SeriesInstanceUID, data.ImageType = series, ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"]
    data.set_pixel_data(np.ascontiguousarray(pixels), "RGB", 8, generate_instance_uid=False)
    data.TotalPixelMatrixRows, data.TotalPixelMatrixColumns = pixels.shape[:2]
    data.NumberOfFrames, data.DimensionOrganizationType = 1, "TILED_FULL"
    shared, measures = pydicom.Dataset(), pydicom.Dataset()
    measures.PixelSpacing = [mpp / 1000] * 2
    shared.PixelMeasuresSequence = [measures]
    data.SharedFunctionalGroupsSequence = [shared]
    path.parent.mkdir(exist_ok=True)
    data.save_as(path, enforce_file_format=True)


def dicom_series(folder, names=("1.dcm", "2.dcm")):
    series = uid.generate_uid()
    dicom_level(folder / names[0], series, PIXELS, 0.25)
    dicom_level(folder / names[1], series, PIXELS[::4, ::4], 1)


PER_CM = {"resolution": ((80_000, 2), (80_000, 2)), "resolutionunit": "centimeter"}
WRITERS = {
    "a.ome.tif": ome_tiff,
    "strips.tif": lambda path: tifffile.imwrite(path, PIXELS, compression="lzw", rowsperstrip=48, **PER_CM),
    "raw.TIFF": lambda path: tifffile.imwrite(path, PIXELS, **PER_CM),
    "planar.tif": lambda path: tifffile.imwrite(path, PIXELS.transpose(2, 0, 1), photometric="rgb", **PER_CM),
    "a.png": lambda path: Image.fromarray(PIXELS).save(path, dpi=(101_600, 101_600)),
    "v2.ome.zarr": lambda path: ome_zarr(path, 2),
    "v3.ome.zarr": lambda path: ome_zarr(path, 3),
    "series": dicom_series,
    "bare": lambda path: dicom_series(path, ("DCM_1", "DCM_0")),
    "uids": lambda path: dicom_series(path, ("1.2.826.1", "1.2.826.2")),
}


@pytest.mark.parametrize("name", WRITERS)
def test_each_format_is_one_slide_with_its_pixels_and_resolution(tmp_path, name):
    WRITERS[name](tmp_path / name)
    ((slide_id, path),) = find_slides([tmp_path])[0]
    slide = open_slide(path)
    assert (slide_id, slide.size_px, slide.mpp) == (name.partition(".")[0], (900, 700), pytest.approx(0.25))
    expected = np.pad(PIXELS, ((0, 100), (0, 100), (0, 0)), constant_values=255)[450:750, 650:950]
    np.testing.assert_array_equal(slide.read_patches(np.array([[650, 450]]), 300)[0], expected)


def test_transparent_png_pixels_are_white(tmp_path):
    Image.new("RGBA", (64, 64), (0, 0, 0, 0)).save(tmp_path / "a.png")
    assert open_slide(tmp_path / "a.png").read_patches(np.array([[0, 0]]), 64).min() == 255


@pytest.mark.parametrize(
    ("description", "mpp", "source"),
    [
        ("Aperio\nx|AppMag = 20|MPP = 0,4990", 0.499, "file"),
        (b"Aperio\nx\x8d|MPP = 0.25", 0.25, "file"),
        ("Aperio\nx|AppMag = 40|MPP = 0", 0.25, "objective"),
        ("Aperio\nx|MPP = 352.78", None, "none"),
        ("Aperio\nx", None, "none"),
    ],
)
def test_resolution_and_its_source(tmp_path, description, mpp, source):
    slide = open_slide(write_slide(tmp_path / "a.svs", PIXELS, description=description))
    assert slide.resolution[:2] == (mpp and pytest.approx(mpp), source)


def test_72_dpi_counts_as_no_resolution(tmp_path):
    path = write_slide(tmp_path / "a.tif", PIXELS, GENERIC, None, resolution=(72, 72), resolutionunit="inch")
    assert open_slide(path).mpp is None


def test_a_lone_coarse_dicom_level_keeps_its_resolution(tmp_path):
    dicom_level(tmp_path / "a.dcm", uid.generate_uid(), PIXELS, 29)
    assert open_slide(tmp_path / "a.dcm").mpp == pytest.approx(29)


def test_a_series_without_extensions_is_found_among_many_files_and_known_by_all_of_its_own(tmp_path):
    dicom_series(folder := tmp_path / "case", ("IM1", "IM0"))
    (folder / "DICOMDIR").write_bytes(bytes(128) + b"DICM1.2.840.10008.1.3.10")
    for number in range(100):
        (folder / f"A{number}").write_text("a note")
    expected = ("case", folder / "IM0")
    assert find_slides([tmp_path])[0] == find_slides([folder / "IM1"])[0] == [expected]
    assert listed_slide("case", folder) == listed_slide("case", folder / "IM1") == expected
    assert member_files(folder / "IM0") == [folder / "IM0", folder / "IM1"]


def test_a_large_folder_without_extensions_is_not_opened_file_by_file(tmp_path, monkeypatch):
    for name in (*map(str, range(300)), "a.svs"):
        (tmp_path / name).touch()
    opened = []
    monkeypatch.setattr("wsipipe.slides.discovery.is_dicom", opened.append)
    assert len(find_slides([tmp_path])[0]) == 1
    assert len(opened) < 100


def test_the_dicom_file_that_lacks_its_image_type_is_named(tmp_path):
    dicom_series(tmp_path)
    level = pydicom.dcmread(tmp_path / "2.dcm")
    del level.ImageType
    level.save_as(tmp_path / "2.dcm")
    with pytest.raises(SlideError, match=r"2\.dcm lacks the DICOM Image Type.*Export"):
        open_slide(tmp_path / "1.dcm")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("limit_px", [400_000, 300_000])  # Pillow warns past its limit, and refuses past twice that
def test_a_jpeg_past_pillows_limit_is_read_and_the_limit_stays(tmp_path, monkeypatch, limit_px):
    Image.new("RGB", (900, 700), (200, 200, 200)).save(tmp_path / "a.jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit_px)
    assert (open_slide(tmp_path / "a.jpg").read_patches(np.array([[0, 0]]), 64) == 200).all()
    assert limit_px == Image.MAX_IMAGE_PIXELS


def czi_with(dimension, start=0):
    """A file header, and a directory of one subblock."""
    extents = ((b"X", 0, 8), (b"Y", 0, 8), (dimension, start, 1))
    entry = struct.pack("<2siqiiB5xi", b"DV", 3, 1024, 0, 0, 0, len(extents))
    entry += b"".join(struct.pack("<4siifi", name, first, size, 0, size) for name, first, size in extents)
    header = struct.pack("<16sqqi12x32siq", b"ZISRAWFILE", 512, 512, 1, b"1" * 32, 0, 544).ljust(544, b"\0")
    directory = struct.pack("<16sqqi124x", b"ZISRAWDIRECTORY", 128 + len(entry), 128 + len(entry), 1)
    return lambda path: path.write_bytes(header + directory + entry)


def cut(share):
    def write(path):
        content = write_slide(path, PIXELS).read_bytes()
        path.write_bytes(content[: int(len(content) * share)])

    return write


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("half.svs", cut(0.5), "truncated"),
        ("nearly.svs", cut(0.98), "truncated"),
        ("empty.svs", cut(0), "is empty"),
        ("text.svs", lambda path: path.write_text("<html>Not found</html>"), "unreadable"),
        ("a.svs.partial", cut(0.5), "unfinished download"),
        ("a.vsi", cut(1), "unsupported format .Olympus"),
        ("a.mrxs", lambda path: path.write_bytes(b"\xff\xd8\xff"), "MIRAX data folder"),
        (
            "dapi.ome.tif",
            lambda path: tifffile.imwrite(path, np.ones((4, 300, 300), "u2"), photometric="minisblack"),
            "fluorescence",
        ),
        ("time.czi", czi_with(b"T"), r"dimension of time \(T\).*Export one plane"),
        ("dapi.czi", czi_with(b"C", 1), "fluorescence"),
        ("packed.svs", lambda path: path.write_bytes(gzip.compress(b"a slide")), "Unpack"),
        ("case", lambda path: write_slide(path / "a.svs", PIXELS), "does not hold exactly one slide"),
        ("gone.svs", lambda path: None, "cannot be read"),
    ],
)
def test_each_kind_of_bad_file_has_its_own_message(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(SlideError, match=f"{name}.*{message}"):
        open_slide(tmp_path / name)


def test_a_single_level_gigapixel_slide_gives_its_overview_in_little_memory(tmp_path):
    tile = encode_tile(np.full((240, 240, 3), 200, np.uint8), APERIO)
    path = write_levels(tmp_path / "a.svs", [((32_400, 32_400), [tile] * 135**2)], APERIO, 0.25)
    tracemalloc.start()
    overview = read_tissue_overview(open_slide(path), 0.25, 2)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert np.median(overview.pixels) == 200
    assert peak_bytes < 100e6


@needs_shared
@pytest.mark.parametrize("name", ["OS-1-detail.ome.tif", "OS-2-ndpi.ome.tif"])
def test_qupath_exports_equal_tifffile(name):
    path = DATA / "slides" / name
    found = open_slide(path).read_patches(np.array([[100, 60]]), 300)[0]
    assert np.abs(found.astype(int) - tifffile.imread(path)[60:360, 100:400]).max() <= 1


def test_a_ventana_variant_that_openslide_refuses_is_not_read_as_plain_tiff(tmp_path, monkeypatch):
    def refuse(*_):
        raise openslide.OpenSlideError('Bad direction attribute "LEFT"')

    path = write_slide(tmp_path / "a.bif", PIXELS, GENERIC)
    monkeypatch.setattr("wsipipe.slides.formats.opening.detect_vendor", lambda _: "ventana")
    monkeypatch.setattr(openslide.lowlevel, "open", refuse)
    with pytest.raises(SlideError, match=r"unsupported variant of the ventana format.*LEFT"):
        open_slide(path)
