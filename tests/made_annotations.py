"""NDP.view's annotations, and a Hamamatsu slide for them to lie on."""

import io

import tifffile
from PIL import Image


def freehand(points_nm, closed=1):
    points = "".join(f"<point><x>{x}</x><y>{y}</y></point>" for x, y in points_nm)
    return f"<closed>{closed}</closed><pointlist>{points}</pointlist>"


def ndpa(*shapes):
    views = "".join(
        f"<ndpviewstate><title>{title}</title><details/><coordformat>nanometers</coordformat><x>7</x><y>7</y>"
        f'<annotation type="{kind}">{body}</annotation></ndpviewstate>'
        for title, kind, body in shapes
    )
    return f'<?xml version="1.0" encoding="utf-8" standalone="yes"?><annotations>{views}</annotations>'


def write_ndpi(path, pixels, centre_nm):
    """One level at 500 nm a pixel. `centre_nm` is where the image's centre lies from that of the glass."""
    path.parent.mkdir(exist_ok=True)
    Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG", restart_marker_rows=1, subsampling=0)
    offsets = [(65422, "i", 1, centre_nm[0]), (65423, "i", 1, centre_nm[1]), (65424, "i", 1, 0)]
    tifffile.imwrite(
        path,
        iter([jpeg.getvalue()]),
        shape=pixels.shape,
        dtype="uint8",
        compression="jpeg",
        photometric="ycbcr",
        subsampling=(1, 1),
        rowsperstrip=len(pixels),
        metadata=None,
        resolution=(20_000, 20_000),
        resolutionunit="centimeter",
        extratags=[(65420, "I", 1, 1), (65421, "f", 1, 20), *offsets],
    )
    return path
