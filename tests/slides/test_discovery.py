import unicodedata

import pytest

from wsipipe import WsipipeError
from wsipipe.slides.discovery import find_slides
from wsipipe.slides.fingerprint import fingerprint


def touch(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(name.encode())


def test_ids_lose_one_extension_and_nothing_else(tmp_path):
    ids = ["a.1", "a.2", "007", "7", "case [2] (b)", "腫瘍", "Müller", "TCGA-05-4244-01Z-00-DX1.d4ff32cd"]
    touch(
        tmp_path, *(f"deep/{unicodedata.normalize('NFD', name)}.svs" for name in ids), "UP.SVS", "b.ome.tiff", "c.vsi"
    )
    assert {slide.slide_id for slide in find_slides([tmp_path])[0]} == {*ids, "UP", "b", "c"}


def test_hidden_files_companions_and_workspaces_are_not_slides(tmp_path):
    touch(tmp_path, "a.svs", "._a.svs", ".cache/b.svs", "notes.txt", "a_label.jpg", "m.mrxs", "m/preview.jpg")
    touch(tmp_path, "out/.wsipipe", "out/tiles/x/z.jpg", "out/heatmaps/abmil/y.png")
    found, skipped = find_slides([tmp_path])
    assert [slide.slide_id for slide in found] == ["a", "m"]
    assert "a_label.jpg" in skipped[0].path


def test_two_slides_with_one_id_are_an_error_but_one_named_twice_is_not(tmp_path):
    touch(tmp_path, "x/a.svs", "y/a.ndpi")
    assert len(find_slides([tmp_path / "x", tmp_path / "x/a.svs"])[0]) == 1
    with pytest.raises(WsipipeError, match=r"x/a\.svs and .*y/a\.ndpi"):
        find_slides([tmp_path])


def test_a_fingerprint_follows_content_and_not_the_name(tmp_path):
    for name, first in (("a.svs", b"1"), ("b.svs", b"1"), ("c.svs", b"2")):
        (tmp_path / name).write_bytes(first + bytes(2_000_000))
    a, b, c = (fingerprint(tmp_path / f"{name}.svs") for name in "abc")
    assert a == b != c
