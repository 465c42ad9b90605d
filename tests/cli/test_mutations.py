"""A damaged file gives a result or a plain message. `BOXWRIGHT_MUTATIONS` sets how many."""

import json
import os
import re
import shutil
import zlib

import numpy as np
import pytest
import torch
from support import TESTS, TINY, TINY_CAMERA, as_folder, labels_as_results
from test_folder_files import WRITERS

import boxwright as bw
from boxwright import checks
from boxwright.deploy.checkpoints.reading import read_checkpoint
from boxwright.detectors.recipes import load_recipe
from boxwright.layouts import open_everything, read_results
from boxwright.layouts.kitti.simulated import simulate_kitti
from boxwright.layouts.nuscenes.simulated import simulate_nuscenes
from boxwright.metrics.breakdown import break_down

# Huge values overflow, which NumPy warns of. That is a result, and no crash.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

MUTATIONS = int(os.environ.get("BOXWRIGHT_MUTATIONS", 500))
NUMBERS = (
    b"0 -1 1 -0.0 1e-320 1e30 1e308 -1e308 1e999 NaN nan 99999999999999999999 4294967296".split()
)
WORDS = [
    *NUMBERS,
    *b'null true [] {} "" "\\ud800" , ; " # \\ \x00 \xff \xc3\xa9 ../a'.split(),
    b"\n",
    b"",
]


def mutated(content, rng):
    for _ in range(rng.choice([1, 1, 1, 2, 5])):
        span = len(content) if rng.random() < 0.7 else min(len(content), 400)
        at, kind = rng.integers(span + 1), rng.integers(9)
        pattern = rb"-?\d[\d.e+-]*" if kind < 7 else rb'"[^"]*"|[\w.+-]+|\[[^][]*\]'
        if kind == 0:
            content = content[:at]
        elif kind == 1:
            content = content[:at] + rng.bytes(size := rng.integers(1, 5)) + content[at + size :]
        elif kind == 2:
            content = content[:at] + content[max(0, at + rng.integers(-60, 60)) :]
        elif kind == 3:
            lines = content.split(b"\n")
            lines[rng.integers(len(lines))] = lines[rng.integers(len(lines))]
            content = b"\n".join(lines)
        elif found := list(re.finditer(pattern, content[:200_000])):
            words = [*WORDS, *(m[0] for m in found[:20])] if kind >= 7 else NUMBERS
            old = found[rng.integers(len(found))]
            content = (
                content[: old.start()] + words[rng.integers(len(words))] + content[old.end() :]
            )
    return content


def checked(root):
    dataset = open_everything(root)
    checks.check(dataset)
    return [frame.points for frame in bw.open_dataset(root)]


def scored(root, *paths):
    for path in paths:
        results = read_results(bw.open_dataset(root), path)
        results.scores(), break_down(results.comparison)


def with_scores(labels, folder):
    folder.mkdir()
    for path in labels.iterdir():
        rows = (row for row in path.read_text().splitlines() if "DontCare" not in row)
        (folder / path.name).write_text("".join(f"{row} 0.5\n" for row in rows))
    return folder


def kitti(root, streets):
    simulate_kitti(root, train=1, val=1, seed=1)
    found = with_scores(root / "training/label_2", root / "found")
    files = [*root.rglob("000001.txt"), root / "ImageSets/val.txt"]
    return files, lambda: (scored(root, found), checked(root))


def folder(root, streets):
    frame = bw.open_dataset(streets)[0]
    as_folder([bw.Frame(name, frame.points[::20], frame.boxes) for name in "ab"], root)
    found, camera = with_scores(root / "labels", root / "found"), frame.cameras["image_2"]
    lens = {
        "intrinsic": camera.image_from_cam.tolist(),
        "extrinsic": camera.cam_from_lidar.tolist(),
    }
    tracked = "x,y,z,l,w,h,yaw,class,track_id,vx,vy{0}\n9,0,-1,4,2,1.5,0,Car,1,0.5,0{1}\n"
    texts = {
        "labels/b.txt": tracked.format("", ""),
        "found/b.txt": tracked.format(",score", ",0.5"),
        "frames.txt": "id timestamp x y z qw qx qy qz\na 0 0 0 0 1 0 0 0\nb 1 5 0 0 1 0 0 0",
        "dataset.toml": 'columns = ["x", "y", "z", "intensity"]\nintensity_scale=1\nframe_rate=1',
        "calib/camera/front.json": json.dumps(lens),
        "ImageSets/val.txt": "a\nb\n",
    }
    for name, text in (texts | {"camera/front/a.png": ""}).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    shutil.copy(camera.image, root / "camera/front/a.png")
    files = [root / name for name in (*texts, "labels/a.txt", "found/a.txt", "camera/front/a.png")]
    return files, lambda: (scored(root, found), checked(root))


def projects(root, streets):
    place, sides = {"x": 9, "y": 0, "z": -1}, {"length": 4, "width": 2, "height": 1}
    psr = {"position": place, "scale": {"x": 4, "y": 2, "z": 1}, "rotation": place}
    box = {"name": "Car", "centroid": place, "dimensions": sides, "rotations": place}
    contents = {
        "a/label/1.json": [{"obj_id": "1", "obj_type": "Car", "psr": psr}],
        "b/labels/1.json": {"objects": [box, {"name": "Car", "vertices": np.eye(8, 3).tolist()}]},
        "b/labels/_classes.json": {"format": "centroid_abs"},
    }
    for name in "a/lidar", "a/label", "b/pointclouds", "b/labels":
        (root / name).mkdir(parents=True)
    for name in "a/lidar", "b/pointclouds":
        np.save(root / name / "1.npy", bw.open_dataset(streets)[0].points[::20])
    for name, content in contents.items():
        (root / name).write_text(json.dumps(content, indent=1))
    return [root / name for name in contents], lambda: [checked(root / name) for name in "ab"]


def scans(root, streets):
    files = [root / f"{number}/points/a{suffix}" for number, (suffix, _) in enumerate(WRITERS)]
    for path, (_, write) in zip(files, WRITERS, strict=True):
        path.parent.mkdir(parents=True)
        write(path, bw.open_dataset(streets)[0].points[:200])
    return files, lambda: [checked(path.parents[1]) for path in files]


def nuscenes(root, streets):
    simulate_nuscenes(root, train=0, val=2, seed=1, scene_frames=2, sweeps=2)
    results = root / "detections.json", root / "tracks.json"
    for tracks, path in enumerate(results):
        path.write_text(json.dumps(labels_as_results(root, tracks), indent=1))
    tables = [path for path in root.glob("v*/*.json") if path.stem not in ("log", "map")]
    return [*sorted(tables), *results * 4], lambda: (scored(root, *results), checked(root))


def recipes(root, streets):
    given = {"centerpoint-kitti-voxel": [], "smoke-kitti": [], "sparsedrive-nuscenes": TINY_CAMERA}
    for name, changes in (given | {"centerpoint-nuscenes": TINY}).items():
        (root / f"{name}.toml").write_text(load_recipe(name, changes).toml())
    return (files := sorted(root.iterdir())), lambda: [load_recipe(path).toml() for path in files]


def models(root, streets):
    model = shutil.copy(TESTS / "released/format-1.safetensors", root / "model")
    stored = {"state_dict": {"a.weight": torch.ones(2, 3)}, "meta": {"config": "a = 1"}}
    for name, zipped in ("new.pth", True), ("old.pth", False):
        torch.save(stored, root / name, _use_new_zipfile_serialization=zipped)
    others, points = sorted(root.glob("*.pth")), bw.open_dataset(streets)[0].points[::20]
    return [model, *others], lambda: (*map(read_checkpoint, others), bw.load(model).detect(points))


MAKERS = kitti, folder, projects, scans, nuscenes, recipes, models


@pytest.mark.parametrize("make", MAKERS)
def test_a_mutated_file_gives_a_result_or_a_message(make, streets, tmp_path):
    (files, use), refused, crashes = make(tmp_path, streets), 0, {}
    use()
    for number in range(count := -(-MUTATIONS // len(MAKERS))):
        rng = np.random.default_rng([zlib.crc32(make.__name__.encode()), number])
        clean = (path := files[number % len(files)]).read_bytes()
        path.write_bytes(mutated(clean, rng))
        try:
            use()
        except bw.InputError:
            refused += 1
        except Exception as error:
            crashes[repr(error)[:200]] = f"mutation {number}, of {path.name}"
        path.write_bytes(clean)
    assert not crashes, json.dumps(crashes, indent=1)
    assert 0 < refused < count
