"""A slide as an object that holds files."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch

import wsipipe
from tests.made_slides import APERIO, GENERIC, JPEG_2000, section, write_slide

CORNERS = np.array([[256, 256], [512, 300]])


@pytest.fixture(params=[APERIO, GENERIC, JPEG_2000], ids=["aperio", "generic", "jpeg 2000"])
def path(here, request):
    return write_slide(Path("a.tif"), section(), request.param)


def times_open(path):
    return sum(link.resolve() == path.resolve() for link in Path("/proc/self/fd").iterdir())


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="needs /proc to list open files")
@pytest.mark.parametrize("path", [APERIO, GENERIC], indirect=True)  # OpenSlide keeps no file open between reads
def test_closing_lets_go_of_the_file_at_once(path):
    with wsipipe.open_slide(path) as slide:
        slide.read_patches(CORNERS, 256)
        assert times_open(path)
    assert times_open(path) == 0
    assert repr(slide).startswith("Slide('a.tif': ")
    assert repr(slide).endswith("closed)")
    with pytest.raises(wsipipe.SlideError, match="has been closed"):
        slide.read_patches(CORNERS, 256)


def test_a_pickled_slide_reads_the_same_from_another_directory(path, monkeypatch):
    slide = wsipipe.open_slide(path)
    expected = slide.read_patches(CORNERS, 256)
    monkeypatch.chdir("/")
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(slide)).read_patches(CORNERS, 256), expected)


def test_forked_workers_read_the_same_as_their_parent(path):
    slide = wsipipe.open_slide(path)
    expected = slide.read_patches(CORNERS, 256)
    loader = torch.utils.data.DataLoader(
        CORNERS,
        collate_fn=lambda corners: slide.read_patches(corners, 256),
        num_workers=2,
        multiprocessing_context="fork",
    )
    np.testing.assert_array_equal(np.concatenate(list(loader)), expected)
