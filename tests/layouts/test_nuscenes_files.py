import json
import os
import pickle
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import Tables

import boxwright as bw
from boxwright.geometry import transform_points
from boxwright.layouts.nuscenes import index, official, tables


def world_counts(frame):
    points = transform_points(frame.world_from_lidar, frame.read_points(1)[:, :3].astype(float))
    return bw.ops.points_in_boxes(points, frame.boxes.to_world(frame.world_from_lidar)).sum(1)


def test_real_boxes_hold_their_recorded_points_in_the_world_frame(real_data):
    (frame,) = bw.open_dataset(real_data("nuscenes-frame"))
    assert len(frame.boxes) == 69 and len(frame.cameras) == 6
    assert (world_counts(frame) == frame.boxes.lidar_points).all()
    assert len(frame.points) == 34_688 and len(frame.read_points(drop_near=True)) == 26_414
    assert not frame.points[:, 4].any()


def test_a_cut_from_another_dataset_opens_with_its_own_categories(real_data):
    root = real_data("lyft-tables")
    for path in root, root / "v1.01-train", root / "v1.01-train/v1.01-train":
        (frame,) = bw.open_dataset(path)
        assert frame.boxes.names == ["car"] * 4 and "emergency_vehicle" in frame.boxes.classes
        assert np.isnan(frame.boxes.velocities).all() and not frame.boxes.unseen.any()
        assert len(frame.cameras) == 7
    assert bw.open_dataset(root).split == "val"
    with pytest.raises(bw.InputError, match=r"lyft-tables/lidar/host-a101_lidar1.*no such scan"):
        len(frame.points)


def test_the_devkit_agrees_on_sweeps_boxes_velocities_and_cameras(drives, devkit, tmp_path):
    devkit("frames", drives, tmp_path / "theirs.npz")
    theirs = np.load(tmp_path / "theirs.npz")
    for frame in bw.open_dataset(drives, "all"):
        assert_allclose(frame.read_points(drop_near=True), theirs[f"{frame.id}-points"], atol=1e-4)
        velocities = frame.boxes.to_world(frame.world_from_lidar).velocities
        seen = transform_points(
            frame.cameras["CAM_BACK"].cam_from_lidar, frame.boxes.geometry[:, :3]
        )
        ours = np.hstack([frame.boxes.geometry, velocities, seen])
        assert_allclose(ours, theirs[f"{frame.id}-boxes"], atol=1e-9)


def test_sweeps_line_up_and_carry_their_age(drives):
    first, second, third, *_ = bw.open_dataset(drives)
    assert (world_counts(second) == second.boxes.lidar_points).all()
    ages = [np.unique(cloud[:, 4]) for cloud in (first.points, second.points, third.read_points(2))]
    assert_allclose(np.concatenate(ages), [0, 0, 0.05, 0.1, 0.5, 0, 0.05], atol=1e-6)
    own, merged = (transform_points(f.world_from_lidar, f.points[:, :3]) for f in (first, second))
    assert_allclose(merged[-len(own) :], own, atol=1e-4)


def test_near_points_leave_earlier_sweeps_and_optionally_the_keyframe(tables):
    for path in tables.root.glob("s*/LIDAR_TOP/*"):
        np.float32([[0.9, -0.9, 0, 7, 3], [0.9, 1.1, 0, 8, 3]]).tofile(path)
    frame = bw.open_dataset(tables.root)[1]
    assert frame.read_points(3)[:, 3].tolist() == [7, 8, 8, 8]
    assert frame.read_points(3, drop_near=True)[:, 3].tolist() == [8, 8, 8]


@pytest.mark.parametrize(
    ("seconds", "speeds"),
    [
        ([0, 0.5, 1], [2, 3, 4]),
        ([0, 2, 2.5], [np.nan, 1.2, 4]),
        ([0, 1.5, 3.1], [2 / 3, np.nan, np.nan]),
    ],
)
def test_velocity_comes_from_near_enough_neighbours(seconds, speeds):
    positions, links = (
        np.array([[0.0, 0], [1, 0], [3, 0], [9, 9]]),
        [[-1, 0, 1, -1], [1, 2, -1, -1]],
    )
    velocities = index._velocities(positions, np.array([*seconds, 0]), *np.array(links))
    assert_allclose(velocities[:, 0], [*speeds, np.nan])


def test_ids_attributes_and_visibility(drives):
    dataset, raw = bw.open_dataset(drives), Tables(drives)
    boxes = dataset[3].boxes
    rows = [row for row in raw["sample_annotation"] if row["sample_token"] == dataset.ids[3]]
    names = {r["token"]: r.get("name") or r["level"] for r in raw["attribute"] + raw["visibility"]}
    assert [dataset.instance_token(i) for i in boxes.track_ids] == [
        r["instance_token"] for r in rows
    ]
    assert list(boxes.visibility) == [names[row["visibility_token"]] for row in rows]
    assert list(boxes.attributes) == ["".join(map(names.get, r["attribute_tokens"])) for r in rows]


def test_official_splits():
    sizes = {name: len(set(scenes)) for name, scenes in official.SPLITS.items()}
    assert [sizes[name] for name in ("train", "val", "test", "mini_train", "mini_val")] == [
        700,
        150,
        150,
        8,
        2,
    ]
    assert len(set().union(*official.SPLITS.values())) == 1000


def test_splits_of_ones_own(tables, capsys):
    def scenes(split):
        return [frame.scene[-2:] for frame in bw.open_dataset(tables.root, split)]

    assert scenes(None) == ["03"] * 6 + ["12"] * 6 and scenes("train") == ["01"] * 4
    assert scenes("scene-0012, scene-0001") == ["01"] * 4 + ["12"] * 6
    (tables.folder / "splits.json").write_text('{"val": ["scene-0012"]}')
    token = bw.open_dataset(tables.root, "scene-0003").ids[2]
    (tables.root / "few.txt").write_bytes(f"\ufeffscene-0001 \r\n\r\n{token}\r\nscene-7".encode())
    assert scenes(None) == ["12"] * 6 and scenes("few") == ["01"] * 4 + ["03"]
    assert "not in the tables: scene-7" in capsys.readouterr().err
    with pytest.raises(bw.InputError, match=r"no split or scene 'dev'.*all, .*val"):
        scenes("dev")


def test_train_never_holds_scenes_of_ones_own_validation_split(tables):
    (tables.folder / "splits.json").write_text('{"val": ["scene-0001"]}')
    assert {f.scene for f in bw.open_dataset(tables.root, "train")} == {"scene-0003", "scene-0012"}


def test_the_split_chooses_among_versions(tables):
    mini = Tables(tables.root)
    mini.folder = shutil.copytree(tables.folder, tables.root / "v1.0-mini")
    with mini.editing("scene") as rows:
        for row, name in zip(rows, ["scene-0103", "scene-0553", "scene-0061"], strict=True):
            row["name"] = name
    assert len(bw.open_dataset(tables.root)) == len(bw.open_dataset(mini.folder, "train")) == 12
    assert len(bw.open_dataset(tables.root, "mini_val")) == len(bw.open_dataset(mini.folder)) == 4


def test_row_order_spacing_and_batches_do_not_matter(drives, tables, monkeypatch, rng):
    monkeypatch.setattr("boxwright.layouts.nuscenes.tables._BATCH", 300)
    for name in "sample", "sample_data", "ego_pose", "instance":
        rows = [
            row | {"note": "}, {", "odd": np.nan} if i == 9 else row
            for i, row in enumerate(tables[name])
        ]
        text = json.dumps(rng.permutation(rows).tolist(), indent=2)
        (tables.folder / f"{name}.json").write_text(
            text, "utf-8-sig" if name == "sample" else "utf-8", newline="\r\n"
        )
    for ours, clean in zip(bw.open_dataset(tables.root), bw.open_dataset(drives), strict=True):
        assert ours.id == clean.id and ours.boxes.names == clean.boxes.names
        assert (ours.points == clean.points).all() and (
            ours.boxes.geometry == clean.boxes.geometry
        ).all()


@pytest.mark.parametrize("kind", tables.KINDS)
def test_a_missing_or_cut_off_table_is_named(kind, tables):
    path = tables.folder / f"{kind.table}.json"
    os.truncate(path, path.stat().st_size - 5)
    with pytest.raises(bw.InputError, match=rf"/{kind.table}\.json: .*cut off"):
        bw.open_dataset(tables.root)
    path.unlink()
    with pytest.raises(bw.InputError, match=rf"/{kind.table}\.json: no such table"):
        bw.open_dataset(tables.root)


@pytest.mark.parametrize(
    ("table", "field", "value", "message"),
    [
        *(
            ("sample_data", f"{t}_token", "lost", "'lost'")
            for t in ("sample", "ego_pose", "calibrated_sensor")
        ),
        *(
            ("sample_annotation", f"{t}_token", "lost", "'lost'")
            for t in ("sample", "instance", "visibility")
        ),
        ("sample_annotation", "attribute_tokens", ["lost"], "'lost', which is not in attribute"),
        ("sample_annotation", "next", "lost", "next 'lost'"),
        ("sample_data", "prev", "lost", "prev 'lost'"),
        ("instance", "category_token", "", "category_token ''"),
        ("sample", "scene_token", "lost", "'lost', which is not in scene"),
        ("sample_annotation", "translation", [1, np.nan, 0], r"NaN.*\[0\]\.translation"),
        ("sample_annotation", "size", [1, 0, 1], "size of 0"),
        ("ego_pose", "rotation", [0, 0, 0, 0], "all zeros"),
        ("sample_data", "is_key_frame", False, "no LIDAR_TOP keyframe"),
    ],
)
def test_a_broken_row_is_named(table, field, value, message, tables):
    with tables.editing(table) as rows:
        rows[0][field] = value
    with pytest.raises(bw.InputError, match=rf"/{table}\.json: .*{message}"):
        bw.open_dataset(tables.root)


def test_the_index_is_reused_until_it_is_stale_or_torn(tables, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(cache := tmp_path / "cache"))
    files, before = set(tables.root.rglob("*")), bw.open_dataset(tables.root)[0].boxes.geometry
    with monkeypatch.context() as patch:
        patch.delattr(index, "_Builder")
        bw.open_dataset(tables.root)
    for name, damage in ("label_pose", 99), ("manifest.json", 30), ("manifest.json", 0):
        os.truncate(*cache.glob(f"*/*/{name}"), damage)
        assert (bw.open_dataset(tables.root)[0].boxes.geometry == before).all()
    with tables.editing("sample_annotation") as rows:
        for row in rows:
            row["size"][2] = 9
    assert (bw.open_dataset(tables.root)[0].boxes.geometry[:, 5] == 9).all()
    assert set(tables.root.rglob("*")) == files


def test_it_opens_without_a_writable_cache(drives, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    assert len(bw.open_dataset(drives)[0].boxes)


def test_a_spawned_worker_maps_the_index_and_gets_no_copy(drives):
    dataset = bw.open_dataset(drives)
    sent = pickle.dumps(dataset)
    assert len(sent) < dataset.index["label_pose"].nbytes / 5
    assert (pickle.loads(sent)[1].points == dataset[1].points).all()
