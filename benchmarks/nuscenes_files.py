"""Tables and results as large as nuScenes' own, made by repeating two real scenes."""

import json
import re
from hashlib import md5
from itertools import cycle

import msgspec
import numpy as np

from benchmarks.workloads import real
from boxwright.layouts.nuscenes.official import SPLITS

_SHARED = ("attribute", "category", "log", "map", "sensor", "visibility")
_REPEATED = ("scene", "sample", "sample_data", "ego_pose", "calibrated_sensor", "instance")
_TOKEN = re.compile(rb'"([0-9a-f]{32})"')


def _renamed(text, copy, kept=()):
    """JSON text with every token but the `kept` ones replaced by this copy's own."""
    parts = _TOKEN.split(text)
    fresh = {
        token: b'"%s"'
        % (token if token in kept else md5(b"%s%d" % (token, copy)).hexdigest().encode())
        for token in set(parts[1::2])
    }
    parts[1::2] = map(fresh.get, parts[1::2])
    return b"".join(parts)


def _write_copies(path, opening, copies, closing):
    with path.open("wb") as file:
        for number, text in enumerate(copies):
            file.write((b"," if number else opening) + text[1:-1])
        file.write(closing)


def _add_other_sensors(tables):
    """Rows between keyframes, up to trainval's 77 for each sample."""
    rows, poses = tables["sample_data"], {pose["token"]: pose for pose in tables["ego_pose"]}
    cameras = cycle([row for row in rows if row["fileformat"] != "pcd"])
    for number in range(77 * len(tables["sample"]) - len(rows)):
        like, token = next(cameras), f"{number:032x}"
        links = {"prev": like["token"], "next": like["token"]}
        rows.append(like | links | {"token": token, "ego_pose_token": token, "is_key_frame": False})
        tables["ego_pose"].append(poses[like["ego_pose_token"]] | {"token": token})


def write_tables(root, names, whole=False):
    """A dataset with these scenes, taken in pairs. `whole` gives it trainval's rows per sample."""
    source, folder = real("nuscenes-val"), root / "v1.0-trainval"
    folder.mkdir(parents=True)
    (root / "maps").symlink_to(source.resolve() / "maps")
    tables = {path.stem: json.loads(path.read_text()) for path in source.glob("v1.0-mini/*.json")}
    if whole:
        _add_other_sensors(tables)
        labels = tables["sample_annotation"]
        kept = {row["token"] for number, row in enumerate(tables["instance"]) if number % 3}
        labels[:] = (row for row in labels if row["instance_token"] in kept)
    shared = {row["token"].encode() for name in _SHARED for row in tables[name]}
    for name in _SHARED:
        (folder / f"{name}.json").write_text(json.dumps(tables[name], indent=0))
    for name in *_REPEATED, "sample_annotation":

        def copies(name=name):
            text = json.dumps(tables[name], indent=0).encode()
            for copy, pair in enumerate(zip(names[::2], names[1::2], strict=True)):
                if name == "scene":
                    rows = [
                        row | {"name": new} for row, new in zip(tables[name], pair, strict=True)
                    ]
                    text = json.dumps(rows, indent=0).encode()
                yield _renamed(text, copy, shared)

        _write_copies(folder / f"{name}.json", b"[", copies(), b"]")


def write_results(path, name, scenes, per_frame=0):
    """A real result file for `write_tables`' scenes. Each copy is jittered and has full digits.

    Frames are filled up to `per_frame` with low-scoring boxes scattered around the real ones.
    """
    rng = np.random.default_rng(0)
    original = json.loads((real("nuscenes-val") / f"results/{name}.json").read_text())

    def varied(boxes):
        extra = [boxes[i] for i in rng.integers(len(boxes), size=max(per_frame - len(boxes), 0))]
        noise = rng.normal(0, 0.02, (len(boxes) + len(extra), 13))
        noise[len(boxes) :, :2] *= 100
        for number, (box, row) in enumerate(zip(boxes + extra, noise.tolist(), strict=True)):
            score = "tracking_score" if "tracking_id" in box else "detection_score"
            box = box | {score: abs(box[score] * (number < len(boxes)) + row.pop())}
            for key in "velocity", "rotation", "size", "translation":
                box[key] = [value + row.pop() for value in box[key]]
            yield box

    def copies():
        for copy in range(scenes // 2):
            results = {token: list(varied(boxes)) for token, boxes in original["results"].items()}
            yield _renamed(msgspec.json.encode(results), copy)

    opening = b'{"meta":%s,"results":{' % json.dumps(original["meta"]).encode()
    _write_copies(path, opening, copies(), b"}}")


def write_val(root, scenes):
    write_tables(root, SPLITS["val"][:scenes])
    write_results(root / "detections.json", "centerpoint-detections", scenes, per_frame=500)
    write_results(root / "tracks.json", "centerpoint-tracks", scenes)


def write_scans(root):
    """Two scenes in which every scan is the same real one."""
    write_tables(root, SPLITS["val"][:2])
    scan = next((real("nuscenes-frame") / "samples/LIDAR_TOP").iterdir()).read_bytes()
    for row in json.loads((root / "v1.0-trainval/sample_data.json").read_text()):
        if row["fileformat"] == "pcd":
            (root / row["filename"]).parent.mkdir(parents=True, exist_ok=True)
            (root / row["filename"]).write_bytes(scan)


def write_trainval(root):
    write_tables(root, SPLITS["train"] + SPLITS["val"], whole=True)
