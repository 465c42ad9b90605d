"""What changes the numbers is declared or confirmed, once for a dataset or a stream."""

import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import AUTO, TINY, TINY_CAMERA, saved_model, yard

import boxwright as bw
from boxwright.data.io.columns import count_columns
from boxwright.data.io.intensity import Intensities


def spinning(elevations, rng):
    """A sensor in a round hall, whose beams fire in this order."""
    up, turn = np.radians(elevations), np.radians(np.arange(0, 360, 0.5))[:, None]
    ranges = np.where(up < 0, np.minimum(-2 / np.tan(up), 25), 25) + rng.normal(
        0, 0.02, (720, len(up))
    )
    axes = ranges * np.cos(turn), ranges * np.sin(turn), ranges * np.tan(up)
    return np.stack(axes, -1).reshape(-1, 3)


@pytest.mark.parametrize("further", range(5))
@pytest.mark.parametrize(
    "elevations",
    [[-30, -9, -28, 5, -26, 7, -24, 9], [-12, -3, 8], [-20, -7, 2, 14], range(-15, 16, 2)],
)
def test_beams_that_take_turns_do_not_multiply_the_columns(elevations, further, rng):
    points = spinning(elevations, rng)
    extras = rng.integers(90, size=len(points)), np.arange(len(points)) % len(elevations)
    extras += np.linspace(0, 0.1, len(points)), rng.normal(0, 3, len(points))
    table = np.column_stack([points, *extras[:further]]).astype("f4")
    assert count_columns(table.ravel()) == 3 + further


def test_beams_with_no_returns_leave_the_columns_open(rng):
    points = np.c_[spinning([-20, 10], rng), rng.random(1440)].astype("f4")
    points[1::2] = 0
    assert count_columns(points.ravel()) is None


@pytest.mark.parametrize(
    ("fifth", "is_age"),
    [
        (lambda n: np.arange(n) % 6 / 20, True),
        (lambda n: np.arange(n) % 64, False),
        (lambda n: np.linspace(0, 0.1, n), False),
        (lambda n: 86_400 + np.arange(n) % 6 / 20, False),
    ],
)
@pytest.mark.parametrize("suffix", [".bin", ".npy"])
def test_a_fifth_column_is_an_age_only_if_it_holds_sweeps(fifth, is_age, suffix, tmp_path):
    yard(tmp_path, change=lambda p, _: np.c_[p, fifth(len(p))], suffix=suffix)
    assert ("age" in bw.open_dataset(tmp_path).point_fields) == is_age


def test_a_clock_is_refused_as_an_age(tmp_path):
    toml = 'columns = ["x", "y", "z", "intensity", "age"]'
    yard(tmp_path, change=lambda p, _: np.c_[p, np.full(len(p), 250)], toml=toml)
    with pytest.raises(bw.InputError, match="age column goes up to 250"):
        len(bw.open_dataset(tmp_path)[0].points)
    detector = bw.load(saved_model(tmp_path, "centerpoint-nuscenes-small", TINY, 5))
    with pytest.raises(bw.InputError, match="age column"):
        detector.detect(np.tile([5, 5, 0, 9, 1234.5], (200, 1)))


def test_values_refute_a_declaration_that_would_mix_the_columns(tmp_path):
    yard(tmp_path, change=lambda p, _: np.c_[p, 0 * p[:, 0]], toml='columns = ["x", "y", "z", "i"]')
    with pytest.raises(bw.InputError, match="its values show 5"):
        len(bw.open_dataset(tmp_path)[0].points)


def test_every_way_to_give_a_scan_reads_its_declaration(model_file, copy, run, tmp_path):
    scans = copy / "training/velodyne"

    def results(source, *options):
        run("predict", model_file, source, "--out", tmp_path / "out", "--force", *options)
        return np.loadtxt(tmp_path / "out/000007.txt", usecols=(1, 2, 3, -1))

    expected = results(copy), results(scans)
    for path in scans.iterdir():
        x, y, z, intensity = np.fromfile(path, "f4").reshape(-1, 4).T
        np.c_[1024 * intensity, 0 * x, x, y, z].tofile(path)
    alone = shutil.copytree(scans, tmp_path / "alone")
    options = "--columns", "intensity,ring,x,y,z", "--intensity-scale", 1024
    assert_allclose(results(alone, *options), expected[1])
    for folder in copy, alone:
        toml = 'columns = ["intensity", "ring", "x", "y", "z"]\nintensity_scale = 1024'
        (folder / "dataset.toml").write_text(toml)
    assert_allclose(results(copy), expected[0])
    for source in scans, scans / "000007.bin", alone:
        assert_allclose(results(source), expected[1])


def test_kitti_and_nuscenes_take_other_column_counts(copy, tables):
    for root, pattern, count in (copy, "*.bin", 4), (tables.root, "*.pcd.bin", 5):
        expected = bw.open_dataset(root)[1].points
        for path in root.rglob(pattern):
            rows = np.fromfile(path, "f4").reshape(-1, count)
            np.c_[rows[:, :4], np.full((len(rows), 2), [7, 0.25], "f4")].tofile(path)
        assert_allclose(bw.open_dataset(root)[1].points, expected)


def test_a_dark_scan_gets_the_gain_of_its_dataset_or_stream(tmp_path):
    def bytes_(points, number):
        return np.c_[points[:, :3], (points[:, 3] * (2 if number == 4 else 255)).round()]

    dataset = bw.open_dataset(yard(tmp_path, change=bytes_), "all")
    model = saved_model(tmp_path, "centerpoint-kitti-small", TINY, 4)
    alone, stream, whole = (bw.load(model, "cpu", "float32") for _ in range(3))
    dark = dataset[4]
    expected = alone.detect(dark.points * np.float32([1, 1, 1, 1 / 255])).scores
    stream.detect(dataset[0].points)
    for found in whole.detect(dark), stream.detect(dark.points):
        assert_allclose(found.scores, expected, atol=1e-6)


@pytest.mark.parametrize(
    ("top", "fractional", "model", "gain"),
    [
        (0.9, True, 1, 1),
        (0.9, True, 255, 255),
        (120, False, 1, 1 / 255),
        (95, True, 100, 1),
        (3000, False, 8191, 1),
        (6, True, 1, None),
        (200, False, 65535, None),
        (3000, False, 255, None),
    ],
)
def test_a_scale_that_the_values_leave_open_is_asked_for(top, fractional, model, gain):
    seen = Intensities(0.8 * top, top, fractional)
    if gain:
        assert seen.gain(model, "") == gain
    else:
        with pytest.raises(bw.InputError, match="intensity_scale"):
            seen.gain(model, "")


def test_mixed_scales_stop_training_and_prediction(model_file, run, tmp_path):
    data = yard(tmp_path / "data", 12, change=lambda p, k: p * [1, 1, 1, 100 if k == 10 else 1])
    assert "fault [intensity-scales]" in run("check", data, status=1)
    assert "10.bin" in run("predict", model_file, data, "--out", tmp_path / "out", status=2)


@pytest.mark.parametrize(
    "names",
    [
        ["t_9.95", "t_10", "t_10.05", "t_10.1", "t_10.15"],
        ["v1.8", "v1.9", "v1.10", "v1.11", "v2.0"],
    ],
)
def test_names_are_in_the_order_of_their_numbers(names, tmp_path):
    (tmp_path / "points").mkdir()
    for name in names:
        np.save(tmp_path / f"points/{name}.npy", np.ones((9, 3)))
    assert bw.open_dataset(tmp_path).ids == names


@pytest.mark.parametrize(
    ("start", "gap", "toml", "seconds"),
    [
        (1.7e12, 100, "", 0.1),
        (1.7e18, 5e7, "", 0.05),
        (1.7e9, 20, "", 20),
        (0, 20, 'time_unit = "ms"', 0.02),
        (0, 20, "", None),
        (45_000, 1 / 864_000, "", None),
    ],
)
def test_the_unit_of_a_folders_times(start, gap, toml, seconds, tmp_path):
    rows = "".join(f"{k} {start + k * gap:.12f}\n" for k in range(5))
    (yard(tmp_path, toml=toml) / "frames.txt").write_text(f"id timestamp\n{rows}")
    if seconds:
        times = [frame.timestamp for frame in bw.open_dataset(tmp_path, "all")]
        assert_allclose(np.diff(times), seconds, atol=1e-5)
    else:
        with pytest.raises(bw.InputError, match="time_unit"):
            bw.open_dataset(tmp_path)


def test_nuscenes_tables_in_nanoseconds_give_the_same_frames(tables):
    expected = bw.open_dataset(tables.root)[2]
    for name in "sample", "sample_data":
        with tables.editing(name) as rows:
            for row in rows:
                row["timestamp"] *= 1000
    frame = bw.open_dataset(tables.root)[2]
    assert_allclose(frame.points, expected.points, atol=1e-5)
    assert_allclose(frame.boxes.velocities, expected.boxes.velocities, atol=1e-4)


def test_times_in_python_must_be_seconds(drives, tmp_path):
    frame, tracker = bw.open_dataset(drives)[0], bw.Tracker()
    tracker.update(frame.boxes, 0)
    for wrong in 50, 1.7e15, None:
        with pytest.raises(bw.InputError, match="seconds"):
            tracker.update(frame.boxes, wrong)
    for time in 0.1, 500:  # a pause, once the clock is known
        tracker.update(frame.boxes, time)
    with pytest.raises(bw.InputError, match="seconds"):
        bw.Frame("a", timestamp=1.7e12)
    detector = bw.load(saved_model(tmp_path, "sparsedrive-nuscenes", TINY_CAMERA))
    first, second = (bw.Frame("a", None, None, frame.cameras, "s", t, np.eye(4)) for t in (0, 500))
    with pytest.raises(bw.InputError, match="seconds"):
        detector.step(second, detector.step(first)[1])


@pytest.mark.parametrize("recipe", ["centerpoint-auto", "centerpoint-kitti-voxel"])
@pytest.mark.parametrize("fields", ["x y z", "x y z intensity", "x y z doppler rcs intensity"])
def test_a_recipe_trains_on_any_named_fields(recipe, fields, run, tmp_path):
    toml = 'columns = ["x", "y", "z", "intensity", "RCS", "doppler"]'
    data = yard(
        tmp_path / "data", names=["Car"] * 2, change=lambda p, _: np.c_[p, p[:, 1::-1]], toml=toml
    )
    voxels = ["model.pillar_size=0.4", "model.voxels.channels=[4, 4, 4, 4, 4]", *TINY[4:]]
    settings = AUTO if "auto" in recipe else [w for change in voxels for w in ("--set", change)]
    chosen = "--set", f"data.point_fields={fields.split()}"
    assert "not trained on" not in run(
        "train", recipe, data, "--out", tmp_path / "run", *settings, *chosen
    )
    detector, frame = bw.load(tmp_path / "run"), bw.open_dataset(data)[0]
    named = dict(zip(["x", "y", "z", "intensity"], frame.points.T, strict=True))
    named |= {"doppler": named["x"], "rcs": named["y"]}
    bare = np.column_stack([named[name] for name in fields.split()])
    assert detector.point_fields == tuple(fields.split()) and len(detector.detect(bare))
    assert_allclose(detector.detect(frame).scores, detector.detect(bare).scores)


def test_an_intensity_that_never_varies_is_not_trained_on(run, tmp_path):
    data = yard(tmp_path / "data", change=lambda p, _: np.c_[p[:, :3], np.full(len(p), 100)])
    run("train", "centerpoint-auto", data, "--out", tmp_path / "run", *AUTO)
    assert bw.load(tmp_path / "run").point_fields == ("x", "y", "z")


def test_one_of_several_lidars_must_be_named(tables):
    expected = bw.open_dataset(tables.root)[0].points
    with tables.editing("sensor") as rows:
        for row in rows:
            if row["channel"] in ("LIDAR_TOP", "CAM_BACK"):
                row.update(channel=row["channel"].partition("_")[2], modality="lidar")
    with pytest.raises(bw.InputError, match="has the LiDARs BACK, TOP"):
        bw.open_dataset(tables.root)
    (tables.root / "dataset.toml").write_text('lidar = "TOP"')
    assert (bw.open_dataset(tables.root)[0].points == expected).all()


@pytest.mark.parametrize(
    ("change", "toml", "message"),
    [
        (lambda p: np.c_[p, p[:, 3], 0 * p[:, 0]], 'columns = ["x", "y", "z"]', "values show 6"),
        (
            lambda p: p.astype("f4").astype("f8").view("f4"),
            'columns = ["x", "y", "z", "i"]',
            "float32",
        ),
        (lambda p: p * [1, 1, 1, 255], "intensity_scale = 1", "intensity_scale is 1"),
    ],
)
def test_a_declaration_that_would_spoil_the_points_is_refused(change, toml, message, tmp_path):
    yard(tmp_path, change=lambda points, _: change(points), toml=toml)
    with pytest.raises(bw.InputError, match=message):
        len(bw.open_dataset(tmp_path)[0].points)


def test_a_few_reflectors_do_not_change_a_scale(rng, tmp_path):
    def shining(points, number):
        points[rng.integers(len(points), size=8 * number), 3] = 20_000
        return points

    dataset = bw.open_dataset(yard(tmp_path, change=shining), "all")
    assert all(len(frame.points) for frame in dataset)
    assert dataset.scans.format.intensity_scale == dataset[0].intensities.gain(1, "") == 1


def test_point_counts_that_are_all_0_are_not_given(tables):
    with tables.editing("sample_annotation") as rows:
        for row in rows:
            row.update(num_lidar_pts=0, num_radar_pts=0)
    assert not bw.open_dataset(tables.root)[0].boxes.unseen.any()


def test_beam_numbers_are_not_taken_for_intensities(rng, tmp_path):
    xyz = spinning([-15, 1, -13, 3, -11, 5, -9, 7, -7, 9], rng)
    rings, intensities = np.arange(len(xyz)) % 10, rng.integers(100, size=len(xyz))
    root = yard(tmp_path / "a", 2, change=lambda *_: np.c_[xyz, rings, intensities])
    with pytest.raises(bw.InputError, match="fourth column holds beam numbers"):
        bw.open_dataset(root)[0]
    (root / "dataset.toml").write_text('columns = ["x", "y", "z", "ring", "intensity"]')
    usual = yard(tmp_path / "b", 2, change=lambda *_: np.c_[xyz, intensities, rings])
    for folder in root, usual:
        assert_allclose(bw.open_dataset(folder)[0].points[:, 3], intensities)


def test_a_frame_rate_must_fit_the_timestamps(tmp_path):
    root = yard(tmp_path, 3, toml="frame_rate = 10")
    (root / "frames.txt").write_text("id timestamp\n0 5.0\n1 5.11\n2 5.2\n")
    assert [frame.timestamp for frame in bw.open_dataset(root)] == [5.0, 5.11, 5.2]
    (root / "frames.txt").write_text("id timestamp\n0 0\n1 1\n2 2\n")
    with pytest.raises(bw.InputError, match=r"1 s apart, but dataset\.toml has frame_rate = 10"):
        bw.open_dataset(root)


def test_a_projection_written_by_columns_is_refused(copy):
    for path in (copy / "training/calib").iterdir():
        rows = dict(line.split(":") for line in path.read_text().splitlines())
        rows["P2"] = " ".join(np.reshape(rows["P2"].split(), (3, 4)).T.ravel())
        path.write_text("".join(f"{key}: {text}\n" for key, text in rows.items()))
    with pytest.raises(bw.InputError, match="P2 is written by columns"):
        bw.open_dataset(copy)[0]


def test_a_comment_that_lists_the_sides_in_another_order_is_refused(tmp_path):
    path = yard(tmp_path, 1) / "labels/0.txt"
    rows = path.read_text()
    path.write_text(f"# label: cx cy cz l w h rot name, with z up\n{rows}")
    assert bw.open_dataset(tmp_path)[0].boxes.geometry[0, 3] == 3
    path.write_text(f"# columns: cx, cy, cz, h, w, l, rot, name\n{rows}")
    with pytest.raises(bw.InputError, match="line 1: this comment has length, width, height in"):
        bw.open_dataset(tmp_path)[0]


def test_a_numbered_class_is_one_however_it_is_saved(tmp_path):
    root = yard(tmp_path, 1, names=("2", "2.0", f"{2:.18e}", "2.5"))
    boxes = bw.open_dataset(root)[0].boxes
    assert boxes.names == ["2", "2", "2", "2.5"]
    assert len(boxes.relabelled(["2.0"])) == 3
