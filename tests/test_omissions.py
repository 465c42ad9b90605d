"""What a step leaves out is counted: fatal, said once, or quiet."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image
from support import SETTINGS, labels_as_results, yard

import boxwright as bw
from boxwright.layouts.kitti.rows import OUTLINE, read_labels
from boxwright.omissions import Ledger, Reason, accounted, record

LOST = Reason("lost", "keys are lost", "Look.", notable=0.1, fatal=0.9)


def test_a_ledger_judges_the_whole_job_and_counts_a_source_once(capsys):
    with accounted():
        for source, lost in ("a", 5), ("a", 5), ("b", 0):
            record(LOST, source, lost, 5 if source == "a" else 95)
    with accounted():
        record(LOST, "a", 5, 5), record(LOST, "b", 0, 15)
    assert capsys.readouterr().err == "5 of 20 keys are lost: a. Look.\n"
    with pytest.raises(bw.InputError, match="9 of 10 keys are lost: front"), accounted():
        record(LOST, "a", 9, 10, ["front"])
    with Ledger():
        record(LOST, "a", 10, 10)
    for source in "abc":
        record(LOST, source, 10, 10)
    assert capsys.readouterr().err == "10 of 10 keys are lost: a. Look.\n"


def lines(said):
    """Those that are about an omission."""
    return [
        line for line in said.splitlines() if " of " in line and ": " in line and line[0].isdigit()
    ]


def test_clean_data_is_quiet(streets, drives, run, tmp_path):
    for data, recipe in (
        (streets, "centerpoint-kitti-small"),
        (drives, "centerpoint-nuscenes-small"),
    ):
        out = tmp_path / recipe
        said = run("train", recipe, data, "--out", out, *SETTINGS, "--set", "data.train_split=all")
        said += run("predict", out, data, "--out", out / "found")
        said += run("eval", data, out / "found")
        # These few drives do lack a trailer.
        assert [line for line in lines(said) if "in range: trailer." not in line] == []


def test_training_names_classes_and_fields_that_it_leaves_out(run, tmp_path):
    toml = 'columns = ["x", "y", "z", "intensity", "ring", "doppler"]'
    data = yard(
        tmp_path / "a", names=("car", "forklift"), change=lambda p, _: np.c_[p, p[:, :2]], toml=toml
    )
    said = run("train", "centerpoint-kitti-small", data, "--out", tmp_path / "run", *SETTINGS)
    assert len(lines(said)) == 3
    for words in (
        "4 of 8 labels count as background",
        "forklift",
        ": Cyclist, Pedestrian.",
        ": doppler.",
    ):
        assert words in said


def test_a_sensor_that_is_too_high_stops_training_and_is_levelled_to_predict(
    model_file, run, tmp_path
):
    data = yard(tmp_path / "data", names=["Car"], change=lambda p, _: p - [0, 0, 7, 0])
    for path in (data / "labels").iterdir():
        path.write_text(path.read_text().replace(" -0.9 ", " -7.9 "))
    words = "train", "centerpoint-kitti-small", data, "--out", tmp_path / "run", *SETTINGS
    assert "4 of 4 labels lie outside the model's range" in run(*words, status=2)
    assert not (tmp_path / "run").exists()
    assert "4 of 4 labels lie outside" in run(*words, "--no-check")
    words = "predict", model_file, data, "--out", tmp_path / "out"
    said = run(*words, "--ground", "none", status=2)
    assert "100% of the points lie outside" in said and not (tmp_path / "out").exists()
    said = run(*words)
    assert "the ground is at z = -8.6" in said and "lie outside" not in said


def test_python_hears_once_of_points_out_of_range(model_file, capsys):
    detector = bw.load(model_file)
    assert not any(len(detector.detect(np.full((50, 4), -9.0))) for _ in range(3))
    assert capsys.readouterr().err.count("outside the model's range") == 1


def scored(folder, rows, rename=None):
    """A copy of the label files, as results."""
    folder.mkdir()
    for path in rows.iterdir():
        text = "".join(f"{r} 0.5\n" for r in path.read_text().splitlines() if "DontCare" not in r)
        (folder / path.name).write_text(text.replace(*rename) if rename else text)
    return folder


def figures(run, tmp_path, *words):
    said = run("eval", *words, "--json", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text()), said


def test_map_renames_classes_in_every_layout(streets, drives, run, tmp_path):
    data = yard(tmp_path / "yard", names=("cart", "Trolley"))
    found = scored(tmp_path / "a", data / "labels", ("Trolley", "buggy"))
    scores, said = figures(run, tmp_path, data, found)
    assert scores["mean_3d_ap"] == 50 and "1 of 2 results are not scored" in said
    maps = "--map", "trolley=cart", "--map", "Buggy=cart"
    scores, said = figures(run, tmp_path, data, found, *maps)
    assert (
        scores["classes"]["cart"]["labels"] == 2 and scores["mean_3d_ap"] == 100 and not lines(said)
    )

    labels = streets / "training/label_2"
    expected = figures(run, tmp_path, streets, scored(tmp_path / "b", labels))[0]
    found = scored(tmp_path / "c", labels, ("Car ", "Auto "))
    assert ": Auto." in figures(run, tmp_path, streets, found)[1]
    assert figures(run, tmp_path, streets, found, "--map", "auto=car")[0] == expected

    (found := tmp_path / "d.json").write_text(text := json.dumps(labels_as_results(drives)))
    expected = figures(run, tmp_path, drives, found)[0]["mean_ap"]
    found.write_text(text.replace('"car"', '"Sedan"'))
    assert figures(run, tmp_path, drives, found, "--map", "sedan=car")[0]["mean_ap"] == expected
    scores, said = figures(run, tmp_path, drives, found, "--map", "car=Sedan,Vna=bus")
    assert scores["mean_ap"] == expected and "or results: Vna." in said
    assert "FROM=TO" in run("eval", drives, found, "--map", "car", status=2)


@pytest.mark.parametrize("outline", [[-1] * 4, [0, 0, 10, 10]])
def test_kitti_labels_with_placeholders_for_2d_boxes_are_scored_in_3d(outline, copy, run, tmp_path):
    for path in (copy / "training/label_2").iterdir():
        rows = read_labels(path)
        rows.values[:, OUTLINE], rows.values[:, :2] = outline, 0
        path.write_text(rows.text())
    found = scored(tmp_path / "found", copy / "training/label_2")
    scores, said = figures(run, tmp_path, copy, found, "--split", "all")
    assert scores["Car"]["3d"]["R40"] == [100] * 3 and "bbox" not in scores["Car"]
    assert "Not the official metric" in said


def test_results_without_2d_boxes_are_not_scored_as_nothing(streets, run, tmp_path):
    found = scored(tmp_path / "found", streets / "training/label_2")
    for path in found.iterdir():
        rows = [row.split() for row in path.read_text().splitlines()]
        path.write_text("".join(" ".join([*r[:4], *"0000", *r[8:]]) + "\n" for r in rows))
    assert "--plain" in run("eval", streets, found, status=2)
    assert figures(run, tmp_path, streets, found, "--plain")[0]["mean_3d_ap"] == 100


def test_kitti_labels_all_round_keep_their_points_and_results(copy):
    behind = "Car 0 0 0 0 0 0 0 1.5 1.6 4 1 1.7 -20 0\n"
    np.float32([[-19.7, -1, -1, 0.5], [9, 0, -1, 0.5]]).tofile(
        copy / "training/velodyne/000006.bin"
    )
    assert len(bw.open_dataset(copy)[0].points) == 1
    for path in (copy / "training/label_2").iterdir():
        path.write_text(path.read_text() + 2 * behind)
    dataset = bw.open_dataset(copy)
    assert len(dataset[0].points) == 2
    assert len(dataset.result_rows(0, dataset[0].boxes).types) == len(dataset[0].boxes)
    (copy / "dataset.toml").write_text('view = "camera"\nimage_size = [800, 300]')
    shutil.rmtree(copy / "training/image_2")
    frame = bw.open_dataset(copy)[0]
    assert len(frame.points) == 1 and frame.cameras["image_2"].size == (800, 300)


def test_categories_beside_nuscenes_own_are_trained_and_scored(tables, run, tmp_path):
    official = tmp_path / "official.json"
    official.write_text(json.dumps(labels_as_results(tables.root)))
    with tables.editing("category") as rows:
        for row in rows:
            row["name"] = row["name"].replace("human.pedestrian.adult", "walker")
    assert "walker" in run("recipes", "centerpoint-auto", "--data", tables.root)
    (found := tmp_path / "found.json").write_text(json.dumps(labels_as_results(tables.root)))
    assert figures(run, tmp_path, tables.root, found)[0]["mean_dist_aps"]["walker"] > 0.99
    assert ": pedestrian." in figures(run, tmp_path, tables.root, official)[1]


def test_the_tracker_follows_every_class():
    tracker, names = bw.Tracker(), ("Cyclist", "Van", "traffic cone", "boat")
    for step in range(4):
        geometry = [[20 * k + step / 2, 0, 0, 2, 1, 1, 0] for k in range(4)]
        tracks = tracker.update(bw.Boxes(geometry, range(4), names), step / 10)
    assert tracks.track_ids.tolist() == [1, 2, 3, 4]


def codes(run, root, status=0):
    run("check", root, "--json", root.parent / "findings.json", status=status)
    return [
        own["code"] for own in json.loads((root.parent / "findings.json").read_text())["findings"]
    ]


def relabel(root, change):
    for path in (root / "labels").iterdir():
        rows = [change(row.split()) for row in path.read_text().splitlines()]
        path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows))


def test_check_sees_what_its_tables_show(run, tmp_path):
    assert codes(run, yard(tmp_path / "clean")) == []
    for name, status in ("delivery_van", 1), ("pallet", 0):
        root = yard(tmp_path / name, names=[name] * 2)
        relabel(root, lambda r: [*r[:3], r[4], r[3], r[5], float(r[6]) + np.pi / 2, r[7]])
        assert codes(run, root, status) == ["wider-than-long"]
    root = yard(tmp_path / "centimetres", names=["Car"])
    relabel(root, lambda r: [*r[:3], 400, 180, 150, *r[6:]])
    assert codes(run, root, 1) == ["implausible-size"]
    relabel(root := yard(tmp_path / "square"), lambda r: [*r[:3], 3.4, 3.4, r[5], 0, r[7]])
    assert codes(run, root) == ["yaw-zero"]
    root = yard(tmp_path / "twice")
    for folder, suffix in ("points", "bin"), ("labels", "txt"):
        shutil.copy(root / f"{folder}/1.{suffix}", root / f"{folder}/7.{suffix}")
    assert codes(run, root) == ["duplicate-scan"]
    root = yard(yard(tmp_path / "split"), [4], names=("cart", "goat"))
    assert codes(run, root) == ["class-split"]


def test_check_fails_with_no_frames_or_no_readable_labels(run, tmp_path):
    root = yard(tmp_path / "other labels")
    for path in list((root / "labels").iterdir()):
        path.rename(path.with_suffix(".xml"))
    assert codes(run, root, 1) == ["unpaired"] * 2
    (tmp_path / "empty/points").mkdir(parents=True)
    (tmp_path / "empty/points/a.e57").touch()
    assert "a.e57" in run("check", tmp_path / "empty", status=1)


def test_a_tilt_is_counted(tables, run):
    assert "[tilt]" not in run("check", tables.root)
    with tables.editing("sample_annotation") as rows:
        for row in rows[::4]:
            row["rotation"][1] += 0.2
    assert "[tilt]" in run("check", tables.root)


@pytest.mark.parametrize(
    ("labelled", "found", "expected"),
    [
        (["1", "-1", "nan"], ["4", "5", "6"], "perfect"),
        (["1", "2.0", "3"], ["4", f"{5:.18e}", "6"], "perfect"),
        (["1", "2", "3"], ["-1", "-1", "-1"], "not scored"),
        (["1", "2", "3"], ["7", "7", "7"], "repeated"),
    ],
)
def test_placeholder_and_repeated_track_ids(labelled, found, expected, run, tmp_path):
    root, header = yard(tmp_path / "a", 4, toml="frame_rate = 10"), "x y z l w h yaw class"
    for folder, ids in (root / "labels", labelled), (tmp_path / "found", found):
        folder.mkdir(exist_ok=True)
        rows = [f"10 {6 * k} 0 3 1 1 0 cart 0.9 {text}\n" for k, text in enumerate(ids)]
        for frame in range(4):
            (folder / f"{frame}.txt").write_text(f"{header} score track_id\n{''.join(rows)}")
    said = run("eval", root, tmp_path / "found", "--json", tmp_path / "scores.json")
    amota = json.loads((tmp_path / "scores.json").read_text()).get("amota")
    assert ("tracks of their own" in said) == (expected == "repeated")
    assert (amota is None) == (expected == "not scored")
    assert (amota == 1) == (expected == "perfect")


def test_scans_in_a_subfolder_are_a_finding(run, tmp_path):
    root = yard(tmp_path, 4)
    (root / "points/tuesday").mkdir()
    (root / "points/3.bin").rename(root / "points/tuesday/3.bin")
    assert "[unreadable]: 1 of 4 scans are left out, since they lie in a sub" in run("check", root)


@pytest.mark.parametrize(
    ("further", "distorted"),
    [
        ({"distCoeffs": [[-0.3, 0, 0, 0]]}, True),
        ({"distortion_coefficients": {"rows": 1, "cols": 2, "data": [0.1, 0]}}, True),
        ({"D": [0, 0, 0, 0], "distortion_model": "plumb_bob", "distance": 3}, False),
    ],
)
def test_a_lens_distortion_is_said_under_its_usual_names(further, distorted, run, tmp_path):
    root = yard(tmp_path, 1)
    for folder in "camera/front", "calib/camera":
        (root / folder).mkdir(parents=True)
    Image.new("RGB", (64, 32)).save(root / "camera/front/0.png")
    lens, pose = [40, 0, 32, 0, 40, 16, 0, 0, 1], [0, -1, 0, 0, 0, 0, -1, 0, 1, 0, 0, 0]
    calibration = {"intrinsic": lens, "extrinsic": pose, **further}
    (root / "calib/camera/front.json").write_text(json.dumps(calibration))
    assert ("lens distortion" in run("check", root)) == distorted


def test_results_whose_scans_have_gone_are_named(model_file, copy, run, tmp_path):
    scans = (copy / "training/velodyne").rename(tmp_path / "scans")
    assert "earlier run" not in run("predict", model_file, scans, "--out", tmp_path / "found")
    (scans / "000002.bin").unlink()
    said = run("predict", model_file, scans, "--out", tmp_path / "found")
    assert "1 of 9 result files are from an earlier run" in said and "000002.txt" in said
