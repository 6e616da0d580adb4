import csv
import io
import uuid
from pathlib import Path

import numpy as np
import tifffile
from PIL import Image

import wsipipe
from tests.conftest import QUICK_TRAINING
from tests.made_slides import damage_tiles, section, write_slide
from tests.outputs import arrays, as_another_tools, cosines, table
from wsipipe.viewer import alike
from wsipipe.viewer.browser import Browser
from wsipipe.viewer.server import create_app


def draft(slide_id, opinion="", note="", replaces=()):
    return {"id": uuid.uuid4().hex, "slide_id": slide_id, "opinion": opinion, "note": note, "replaces": list(replaces)}


def client(workspace=None, has_model=True):
    model = wsipipe.load_model(workspace=workspace) if has_model else None
    browser = create_app(Browser(wsipipe.Workspace(workspace), model), "127.0.0.1", "secret").test_client()
    browser.get("/?token=secret")
    return browser


def test_nothing_is_served_without_the_token(study):
    app = create_app(Browser(wsipipe.Workspace(), wsipipe.load_model()), "127.0.0.1", "secret")
    for path in (
        "/",
        "/slides",
        "/slide",
        "/tile/0/0/0",
        "/overlay/0",
        "/patch/0",
        "/row/0",
        "/alike/0/0",
        "/marks",
        "/marks.csv",
        "/static/viewer.js",
    ):
        for token in ("", "&token=", "&token=secre", "&token=é"):
            refused = app.test_client().get(f"{path}?slide=s00{token}")
            assert (refused.status_code, refused.headers.get("Set-Cookie")) == (403, None)
        assert app.test_client().get(f"{path}?slide=s00&token=secret").status_code == 200
    assert app.test_client().put("/marks", json=draft("s00", "agreed")).status_code == 403
    assert app.test_client().get("/slides", headers={"Authorization": "token secret"}).status_code == 200


def test_only_the_workspaces_slides_are_served_and_only_to_this_machines_names(study):
    write_slide(Path("private.svs"), section())
    get = client().get
    assert get("/tile/0/0/0?slide=s00").mimetype == "image/jpeg"
    for address in (
        "/tile/0/0/0?slide=../../private",
        f"/slide?slide={Path('private.svs').absolute()}",
        "/tile/0/9/0?slide=s00",
        "/overlay/3?slide=s00",
        "/static/../pages.py",
    ):
        assert get(address).status_code == 404
    assert get("/slides?token=secret", headers={"Host": "elsewhere.example"}).status_code == 400


def test_no_tile_shows_the_label_or_macro_image(study):
    path = write_slide(Path("labelled.svs"), section())
    for name in ("label", "macro"):
        tifffile.imwrite(
            path,
            np.full((300, 400, 3), (0, 255, 0), np.uint8),
            append="force",
            description=f"Aperio\n{name} 400x300",
            metadata=None,
            subfiletype=1,
        )
    wsipipe.tile(path)
    get = client().get
    for halvings in range(14):
        tile = np.asarray(Image.open(io.BytesIO(get(f"/tile/{halvings}/0/0?slide=labelled").data)))
        assert tile[..., 0].min() > 60


def picture(response):
    return np.asarray(Image.open(io.BytesIO(response.data))).astype(int)


def test_a_damaged_tile_does_not_look_like_glass(study):
    path = write_slide(Path("hurt.svs"), section())
    damage_tiles(path, [7])  # 240 px, in the second row and column
    wsipipe.tile(path)
    tile = picture(client().get("/tile/0/0/0?slide=hurt"))
    is_yellow = (tile[..., 0] > 200) & (tile[..., 2] < 80)
    assert is_yellow[245:475, 245:475].mean() > 0.7 and not is_yellow[:235].any() and not is_yellow[:, :235].any()


def test_errors_come_first_and_then_the_least_sure_with_or_without_a_label(study, encoder):
    for number, side in enumerate((0, 100, 200, 300, 512)):
        write_slide(Path(f"new/n{number}.svs"), section(seed=50 + number, lesion=(256, 256, side) if side else None))
    Path("new.csv").write_text("slide_id,label\nn4,normal")
    predicted = table(wsipipe.predict("new", labels="new.csv", weights=encoder["weights"]).path)
    order = [row[0] for row in client().get("/slides").json if row[0] in predicted]
    unlabelled = sorted(order[1:], key=lambda name: abs(float(predicted[name]["p_tumor"]) - 0.5))
    assert order == ["n4", *unlabelled]


def test_an_open_slide_agrees_with_the_list_and_gives_the_rule(study, encoder):
    write_slide(Path("slides/extra.svs"), section(seed=60)[..., ::-1] // 2)
    wsipipe.tile("slides")
    wsipipe.extract(**encoder)
    get = client().get
    assert get("/slides").json[-1][:2] == ["extra", ""]
    opened = {name: get(f"/slide?slide={name}").json for name in ("extra", "s01")}
    listed = {row[0]: row for row in get("/slides").json}
    assert all(listed[name] == facts["row"] and facts["row"][1] for name, facts in opened.items())
    assert opened["extra"]["row"][4], "it is unlike training"
    held_out = table(study.out / "models/abmil/predictions.csv")["s01"]
    normal, tumor = (float(held_out[name]) for name in ("p_normal", "p_tumor"))
    assert opened["s01"]["details"][:2] == [
        f"Probabilities: normal {normal:.3f}, tumor {tumor:.3f}",
        "Threshold: tumor above 0.500",
    ]


def test_imported_features_can_be_browsed_without_a_model(study, monkeypatch):
    as_another_tools(study.features.glob("*.h5"), "bags")
    wsipipe.import_features("bags", workspace="w")
    assert "--slides DIR" in client("w", has_model=False).get("/slide?slide=s01").json["problem"]
    monkeypatch.setattr("waitress.server.BaseWSGIServer.run", lambda _: None)
    wsipipe.view(workspace="w", slides="slides", port=0)
    get = client("w", has_model=False).get
    assert len(get("/slides").json) == 12 and get("/slide?slide=s01").json["width"] == 1400
    assert len(get("/alike/600/600?slide=s01").json["matches"]) == 8


def test_a_click_finds_the_most_alike_patches_of_other_slides(study, monkeypatch):
    stored = {path.stem: arrays(path) for path in study.features.glob("*.h5")}
    own = stored.pop("s01")
    row = own["coords"].tolist().index([512, 512])
    likeness = {name: cosines(other["features"], own["features"][[row]]) for name, other in stored.items()}
    best = sorted(likeness, key=lambda name: -likeness[name].max())[:8]
    get = client().get
    found = get("/alike/767/513?slide=s01").json
    assert found["patch"]["box"] == [512, 512, 256, 256] and get("/alike/-9/5?slide=s01").json is None
    assert [(one["slide"], one["row"]) for one in found["matches"]] == [
        (name, likeness[name].argmax()) for name in best
    ]

    folder = wsipipe.explain().path / "slides"
    monkeypatch.setattr(alike, "_MOST_VALUES", 40 * own["features"].shape[1])  # now the cohort is large
    found = client().get("/alike/767/513?slide=s01").json
    patterns = {arrays(folder / f"{one['slide']}.h5")["pattern"][one["row"]] for one in found["matches"]}
    assert patterns == {arrays(folder / "s01.h5")["pattern"][row]} and "of its pattern" in found["among"]


def test_the_patterns_layer_is_the_stored_one_and_covers_new_slides(study, encoder):
    stored = arrays(wsipipe.explain().path / "slides/s01.h5")
    write_slide(Path("twin.svs"), section(seed=1, lesion=(256, 256, 512)), description="Aperio twin|MPP = 0.5")
    wsipipe.predict("twin.svs", weights=encoder["weights"])
    get = client().get
    layer = get("/slide?slide=s01").json["layers"][3]
    colours = {entry["number"]: list(bytes.fromhex(entry["colour"][1:])) for entry in layer["patterns"]}
    drawn, (columns, rows) = picture(get("/overlay/3?slide=s01")), ((stored["coords"] - layer["box"][:2]) // 256).T
    assert drawn[rows, columns, :3].tolist() == [colours[pattern] for pattern in stored["pattern"]]
    assert (picture(get("/overlay/3?slide=twin")) == drawn).all()
    assert (picture(get("/overlay/3?slide=s01&only=0"))[rows, columns, 3] > 0).tolist() == list(stored["pattern"] == 0)


def marks_sheet(of_client):
    return list(csv.DictReader(io.StringIO(of_client.get("/marks.csv").data.decode("utf-8-sig"), newline="")))


def test_marks_outlast_a_restart_and_a_retraining_and_export_as_text(study):
    note = '=HYPERLINK("x"), nécrose\nsecond line'
    first = draft("s01", "unsure")
    for sent in (first, first, draft("s01", "disagreed", note, [first["id"]]), draft("s02", "agreed")):
        assert client().put("/marks", json=sent).status_code == 200
    said = client().get("/slide?slide=s01").json["row"][1]
    wsipipe.train(labels="labels.csv", seed=1, overwrite=True, **QUICK_TRAINING)
    restarted = client()
    assert restarted.get("/marks").json[0]["context"] == f"marked when an earlier abmil said {said}"
    rows = [(row["slide_id"], row["mark"], row["note"], row["of_present_model"]) for row in marks_sheet(restarted)]
    assert rows == [("s01", "disagreed", f"'{note}", "0"), ("s02", "agreed", "", "0")]
    assert "marks and notes" in str(wsipipe.remove(slide="s02", yes=True))
    assert [row["slide_id"] for row in marks_sheet(restarted)] == ["s01"]


def test_two_edits_of_one_mark_both_stay_and_an_empty_one_clears(study):
    one, other, first = client(), client(), draft("s01", "unsure")
    one.put("/marks", json=first)
    one.put("/marks", json=(mine := draft("s01", "agreed", "mine", [first["id"]])))
    other.put("/marks", json=draft("s01", "disagreed", "yours", [first["id"]]))
    assert [row["note"] for row in marks_sheet(one)] == ["mine", "yours"]
    assert [mark["note"] for mark in other.put("/marks", json=draft("s01", replaces=[mine["id"]])).json] == ["yours"]
    bad = (
        draft("s01") | {"id": "../x"},
        draft("s01", "maybe"),
        draft("s01", note="x" * 10_001),
        draft("none", "agreed"),
    )
    assert [one.put("/marks", json=sent).status_code for sent in bad] == [400, 400, 400, 404]
