import cv2
import numpy as np
import openslide
import pytest

from tests.shared_data import DATA, needs_shared
from wsipipe.errors import SlideError
from wsipipe.slides.tissue.detection import find_tissue

MPP = 16
SHAPE = (400, 600)
GLASS = (243, 243, 243)
EOSIN = (220, 140, 185)
STAINS = {
    "eosin": EOSIN,
    "strong eosin": (205, 60, 120),
    "dark haematoxylin": (75, 35, 100),
    "blood": (190, 40, 55),
    "dab": (85, 50, 30),
    "counterstain": (150, 175, 210),
    "trichrome": (70, 120, 190),
    "pale": (230, 226, 236),
}
PENS = {"black": (25, 22, 28), "blue": (30, 75, 190), "green": (40, 140, 95), "red": (225, 45, 55)}


def disc(x, y, radius, shape=SHAPE):
    rows, columns = np.indices(shape)
    return np.hypot(columns - x, rows - y) <= radius


SECTION = disc(250, 200, 130)
RING = disc(350, 200, 130) & ~disc(350, 200, 108)


def draw(*parts, glass=GLASS, shape=SHAPE, noise=0.7):
    """Paint (mask, colour) parts with a stain density that varies from pixel to pixel."""
    rng = np.random.default_rng(0)
    light = np.ones((*shape, 3))
    for where, colour in parts:
        light[where] = (np.array(colour) / GLASS) ** rng.uniform(0.7, 1.3, (where.sum(), 1))
    return (light * glass + rng.normal(0, noise, light.shape)).clip(0, 255).round().astype(np.uint8)


def with_pen(image, where, colour):
    return np.where(where[..., None], image * (np.array(colour) / GLASS), image).astype(np.uint8)


def dice(found, truth):
    return 2 * (found & truth).sum() / (found.sum() + truth.sum())


@pytest.mark.parametrize("stain", STAINS)
def test_every_stain_is_tissue_and_none_is_ink(stain):
    tissue = find_tissue(draw((SECTION, STAINS[stain])), MPP)
    assert dice(tissue.mask, SECTION) > 0.97
    assert not tissue.ink.any()
    assert (tissue.doubt, tissue.doubts) == (0, ())


def test_pale_tissue_is_kept_beside_dark_tissue():
    dark = disc(480, 200, 80)
    assert dice(find_tissue(draw((SECTION, STAINS["pale"]), (dark, STAINS["dab"])), MPP).mask, SECTION | dark) > 0.97


def test_fat_is_kept_whole_although_only_its_cell_walls_show():
    rows, columns = np.indices(SHAPE)
    walls = SECTION & ((rows % 7 == 0) | (columns % 7 == 0))
    assert dice(find_tissue(draw((walls, (236, 226, 234))), MPP).mask, SECTION) > 0.95


@pytest.mark.parametrize("mpp", [4, 8, 16, 32])
def test_a_fragment_of_a_fifth_of_a_millimetre_is_kept_and_a_speck_is_not(mpp):
    fragment, speck = disc(150, 200, 100 / mpp), disc(450, 200, 30 / mpp)
    tissue = find_tissue(draw((fragment | speck, EOSIN)), mpp)
    assert dice(tissue.mask, fragment) > 0.85
    assert not tissue.mask[speck].any()
    assert tissue.doubts == ("very little tissue",)


def test_a_wide_lumen_stays_open():
    wall = SECTION & ~disc(250, 200, 50)
    assert dice(find_tissue(draw((wall, EOSIN)), MPP).mask, wall) > 0.98


@pytest.mark.parametrize("pen", PENS)
@pytest.mark.parametrize("stain", ["eosin", "pale", "counterstain"])
def test_pen_is_removed_over_glass_and_tissue(pen, stain):
    tissue = find_tissue(with_pen(draw((SECTION, STAINS[stain])), RING, PENS[pen]), MPP)
    assert tissue.ink[RING].mean() > 0.98
    assert tissue.mask[SECTION & ~RING].mean() > 0.75
    assert tissue.mask[~SECTION].mean() < 0.005
    assert "much ink" in tissue.doubts


@pytest.mark.parametrize("pen", PENS)
def test_keep_ink_keeps_the_tissue_under_a_stroke(pen):
    tissue = find_tissue(with_pen(draw((SECTION, EOSIN)), RING, PENS[pen]), MPP, keep_ink=True)
    assert tissue.mask[SECTION].mean() > 0.99
    assert not tissue.ink.any()


def test_a_red_line_inside_tissue_may_be_a_vessel_so_it_is_kept_and_doubted():
    vessel = np.zeros(SHAPE, bool)
    vessel[195:207, 150:350] = True
    tissue = find_tissue(with_pen(draw((SECTION, EOSIN)), vessel, PENS["red"]), MPP)
    assert tissue.mask[vessel].all()
    assert tissue.doubts == ("possible red ink",)
    assert 0 < tissue.doubt < 1


def test_a_long_red_circle_is_ink_even_where_it_never_leaves_the_tissue():
    circle = disc(300, 200, 170) & ~disc(300, 200, 158)
    tissue = find_tissue(with_pen(draw((disc(300, 200, 195), EOSIN)), circle, PENS["red"]), MPP)
    assert tissue.ink[circle].mean() > 0.98


def test_dark_haematoxylin_survives_a_black_stroke_across_it():
    tissue = find_tissue(with_pen(draw((SECTION, STAINS["dark haematoxylin"])), RING, PENS["black"]), MPP)
    assert not tissue.mask[RING].any()
    assert tissue.mask[SECTION & ~RING].mean() > 0.75


def test_a_bloody_needle_core_is_not_red_ink():
    core = np.zeros(SHAPE, bool)
    core[180:215, 20:580] = True
    assert dice(find_tissue(draw((core, STAINS["blood"])), MPP).mask, core) > 0.95


def test_slide_edges_and_printed_marks_are_left_out():
    image = draw((SECTION, EOSIN))
    image[:, 20:26] = 150
    image[380:] = 205
    image[60:70, 480:560] = image[25:105, 515:525] = 15
    assert dice(find_tissue(image, MPP).mask, SECTION) > 0.98


@pytest.mark.parametrize("noise", [0, 1, 3, 6])
@pytest.mark.parametrize("vignetting", [0, 0.15])
def test_blank_glass_is_empty(noise, vignetting):
    rows, columns = np.indices(SHAPE)
    light = 1 - vignetting * ((rows - 200) ** 2 + (columns - 300) ** 2) / (200**2 + 300**2)
    tissue = find_tissue((draw(glass=(236, 232, 238), noise=noise) * light[..., None]).astype(np.uint8), MPP)
    assert not tissue.mask.any()
    assert (tissue.doubt, tissue.doubts[0]) == (1, "no tissue")


@pytest.mark.parametrize("shape", [(1, 1), (2, 5), (16, 16), (200, 300)])
@pytest.mark.parametrize("stain", ["eosin", "dark haematoxylin", "counterstain"])
def test_a_crop_with_no_glass_is_all_tissue(shape, stain):
    tissue = find_tissue(draw((np.ones(shape, bool), STAINS[stain]), shape=shape), 8)
    assert tissue.mask.all()
    assert tissue.doubts == ("no glass seen",)


@pytest.mark.parametrize("glass", [(205, 205, 205), (255, 255, 255), (245, 232, 205)])
def test_thresholds_follow_the_glass(glass):
    tissue = find_tissue(draw((SECTION, STAINS["pale"]), glass=glass), MPP)
    assert dice(tissue.mask, SECTION) > 0.97
    assert ("glass far from neutral" in tissue.doubts) == (glass[0] != glass[2])


TINTS = {"pink": (0.97, 0.8, 0.92), "blue": (0.85, 0.88, 0.99), "yellow": (1, 0.97, 0.85), "green": (0.82, 0.97, 0.85)}
FROM_CENTRE_PX = np.hypot(*(np.indices(SHAPE) - [[[200]], [[250]]]))
TINT_DEPTHS = {
    "gradient": np.indices(SHAPE)[1] / SHAPE[1],
    "halo": np.exp(-((FROM_CENTRE_PX / 200) ** 4)),
    "pool": FROM_CENTRE_PX < 180,
}


def with_tint(image, tint, depth):
    return (image * np.array(TINTS[tint]) ** depth[..., None]).round().astype(np.uint8)


@pytest.mark.parametrize("tint", TINTS)
@pytest.mark.parametrize("depth", TINT_DEPTHS)
@pytest.mark.parametrize("stain", ["eosin", "pale"])
def test_tinted_glass_is_neither_tissue_nor_ink(tint, depth, stain):
    tissue = find_tissue(with_tint(draw((SECTION, STAINS[stain])), tint, TINT_DEPTHS[depth]), MPP)
    assert dice(tissue.mask, SECTION) > 0.97
    assert not tissue.ink.any()
    assert tissue.doubts == ("glass far from neutral",)


def test_tinted_glass_inside_a_white_border_is_not_tissue():
    image = with_tint(draw((SECTION, EOSIN)), "pink", np.ones(SHAPE))
    image[:, 500:] = 255
    assert dice(find_tissue(image, MPP).mask, SECTION) > 0.97


def test_fat_is_kept_and_pen_removed_in_a_tinted_pool():
    rows, columns = np.indices(SHAPE)
    walls = SECTION & ((rows % 7 == 0) | (columns % 7 == 0))
    stroke = (abs(columns - 410) < 10) & (abs(rows - 200) < 150)
    image = with_pen(draw((walls, (236, 226, 234))), stroke, PENS["blue"])
    tissue = find_tissue(with_tint(image, "pink", TINT_DEPTHS["pool"]), MPP)
    assert dice(tissue.mask, SECTION) > 0.95
    assert tissue.ink[stroke].all()


def test_faint_spots_printed_on_the_glass_are_not_fat():
    rows, columns = np.indices(SHAPE)
    spots = np.hypot(rows % 12 - 6, columns % 12 - 6) < 3.2
    image = draw((SECTION, STAINS["pale"]), noise=0.3)
    image[spots] -= 4
    assert dice(find_tissue(image, MPP).mask, SECTION) > 0.98


@pytest.mark.parametrize(("colour", "radius_px"), [((235, 195, 220), 25), (EOSIN, 100)], ids=["colloid", "hyaline"])
def test_tissue_without_texture_is_kept_if_small_or_dark(colour, radius_px):
    image = draw((SECTION, EOSIN))
    image[disc(250, 200, radius_px)] = colour
    assert find_tissue(image, MPP).mask[disc(250, 200, radius_px)].all()


@needs_shared
@pytest.mark.parametrize("name", ["her2st_C2", "her2st_C3"])
def test_real_sections_on_glass_that_eosin_has_bled_over(name):
    overview = cv2.imread(str(DATA / f"sections/{name}.jpg"), cv2.IMREAD_REDUCED_COLOR_8)[..., ::-1].copy()
    truth = cv2.imread(str(DATA / f"sections/{name}.mask.png"), cv2.IMREAD_GRAYSCALE) > 0
    assert dice(find_tissue(overview, 8 * 0.69).mask, truth) > 0.95


@pytest.mark.parametrize(("fill", "marked"), [(255, True), (255, False), (0, False)])
def test_unscanned_areas_are_neither_glass_nor_tissue_nor_ink(fill, marked):
    scanned = disc(250, 200, 170)
    image = draw((SECTION, EOSIN), glass=(236, 229, 234))
    image[~scanned] = fill
    tissue = find_tissue(image, MPP, scanned if marked else None)
    assert dice(tissue.mask, SECTION) > 0.98
    assert not tissue.ink.any()


def test_nothing_scanned_is_no_tissue():
    assert not find_tissue(draw(), MPP, np.zeros(SHAPE, bool)).mask.any()


def test_a_large_overview_of_odd_size_keeps_its_shape_and_position():
    shape = (1001, 1103)
    section = disc(1000, 900, 150, shape)
    assert dice(find_tissue(draw((section, EOSIN), shape=shape), MPP).mask, section) > 0.98


@pytest.mark.parametrize("colour", [(0, 0, 200), (20, 180, 90), (90, 90, 90)])
def test_fluorescence_is_refused(colour):
    with pytest.raises(SlideError, match="fluorescence"):
        find_tissue(draw((SECTION, colour)) * SECTION[..., None], MPP)


@needs_shared
def test_a_real_fluorescence_scan_is_refused():
    with openslide.OpenSlide(DATA / "slides/test3-DAPI.ndpi") as slide, pytest.raises(SlideError, match="fluorescence"):
        find_tissue(np.asarray(slide.get_thumbnail((124, 152))), 7.3)


@needs_shared
def test_real_grey_ihc_is_tissue_in_a_crop_and_beside_black_pen():
    kidney = cv2.imread(str(DATA / "overviews/ihc_kidney.jpg"), cv2.IMREAD_COLOR)[..., ::-1]
    assert find_tissue(kidney[120:240, 500:850].copy(), 14).mask.mean() > 0.98
    ring = disc(730, 360, 260, kidney.shape[:2]) & ~disc(730, 360, 230, kidney.shape[:2])
    ink = find_tissue(with_pen(kidney, ring, PENS["black"]), 14).ink
    with_margin = disc(730, 360, 272, kidney.shape[:2]) & ~disc(730, 360, 218, kidney.shape[:2])
    assert ink[ring].all()
    assert ink[~with_margin].mean() < 0.005


def smear(cells_per_mm2, mpp, colours):
    """A disc 10 mm wide of cells 40 µm wide, drawn at 4 µm and reduced. Also the cells' rows and columns."""
    rng, image = np.random.default_rng(0), np.full((3000, 3000, 3), 243, np.uint8)
    centres = rng.integers(250, 2750, (cells_per_mm2 * 100, 2))
    centres = centres[np.hypot(*(centres - 1500).T) < 1250]
    for centre in centres.tolist():
        cv2.circle(image, centre, 5, colours[rng.integers(len(colours))], -1)
    reduced = cv2.resize(image, None, fx=4 / mpp, fy=4 / mpp, interpolation=cv2.INTER_AREA)
    return reduced, tuple((centres * 4 // mpp).T[::-1])


@pytest.mark.parametrize("mpp", [8, 20])
@pytest.mark.parametrize("cells_per_mm2", [10, 50, 200])
def test_sparse_cytology_is_tissue(cells_per_mm2, mpp):
    image, cells = smear(cells_per_mm2, mpp, [(150, 205, 215), (235, 165, 170), (140, 120, 190)])
    mask = find_tissue(image, mpp).mask
    assert mask[cells].mean() > 0.95
    assert not mask[: 500 // mpp].any()


def test_sparse_cytology_is_found_on_tinted_glass():
    image, cells = smear(10, 20, [(150, 205, 215), (235, 165, 170), (140, 120, 190)])
    mask = find_tissue(with_tint(image, "pink", np.indices(image.shape[:2])[1] / image.shape[1]), 20).mask
    assert mask[cells].mean() > 0.95
    assert not mask[:25].any()


def test_grey_dust_is_not_cytology():
    assert not find_tissue(smear(50, 8, [(90, 90, 92), (170, 168, 166)])[0], 8).mask.any()
