"""The folder layout's files, as tools write them and as people save them."""

import json
import unicodedata

import laspy
import numpy as np
import pytest
from numpy.testing import assert_allclose
from pypcd4 import Encoding, PointCloud
from support import read_cloud, yard

import boxwright as bw
from boxwright.data.io.columns import count_columns
from boxwright.data.io.rows import read_boxes, result_rows
from boxwright.layouts.folder.tools import read_labelcloud

NAMES = "x", "y", "z", "intensity"


@pytest.fixture(scope="module")
def scan(streets):
    points = bw.open_dataset(streets)[0].points[::5].round(3)
    points[:, 3] = (255 * points[:, 3]).round()
    return points


def write_pcd(encoding):
    def write(path, points):
        columns = [points[:, k] for k in (3, 0, 1, 2)] + [np.zeros(len(points), np.uint16)]
        fields, kinds = ("Intensity", *"xyz", "ring"), [np.float32] * 4 + [np.uint16]
        PointCloud.from_points(columns, fields, kinds).save(path, encoding)

    return write


def write_ply(text):
    def write(path, points):
        form = "ascii" if text else "binary_little_endian"
        fields = "".join(f"property float {name}\n" for name in (*"xyz", "scalar_Intensity"))
        head = f"ply\nformat {form} 1.0\nelement vertex {len(points)}\n{fields}end_header\n"
        rows = "".join(" ".join(map(str, row)) + "\n" for row in points).encode()
        path.write_bytes(head.encode() + (rows if text else points.tobytes()))

    return write


def write_las(path, points):
    file = laspy.create(point_format=3)
    file.header.scales = [0.001] * 3
    file.x, file.y, file.z, file.intensity = *points.T[:3].astype(float), points[:, 3].astype(int)
    file.write(path)


WRITERS = [
    (".bin", lambda path, points: points.tofile(path)),
    (
        ".bin",
        lambda path, points: np.c_[points, np.arange(len(points)) % 32].astype("f4").tofile(path),
    ),
    (".npy", lambda path, points: np.save(path, points.astype(np.float64))),
    (
        ".npy",
        lambda path, points: np.save(path, np.rec.fromarrays(points.T[::-1], names=NAMES[::-1])),
    ),
    *(
        (".pcd", write_pcd(kind))
        for kind in (Encoding.ASCII, Encoding.BINARY, Encoding.BINARY_COMPRESSED)
    ),
    *((".ply", write_ply(text)) for text in (False, True)),
    (".las", write_las),
    (".laz", write_las),
]


@pytest.mark.parametrize(("suffix", "write"), WRITERS)
def test_every_format_gives_the_same_points_and_notices_a_cut(suffix, write, scan, tmp_path):
    (tmp_path / "points").mkdir()
    write(path := tmp_path / f"points/my scan é{suffix}", scan)
    dataset = bw.open_dataset(tmp_path)
    assert dataset.point_fields == NAMES and dataset[0].boxes is None
    assert_allclose(dataset[0].points, scan, atol=1e-3)
    path.write_bytes(path.read_bytes()[:-1001])
    with pytest.raises(bw.InputError, match="my scan é"):
        bw.open_dataset(tmp_path)[0].points  # noqa: B018


def test_columns_are_never_told_from_the_size(scan, rng, tmp_path):
    (tmp_path / "points").mkdir()
    path, scan = tmp_path / "points/a.bin", rng.permutation(scan)[:2520]  # which 3 to 10 all divide
    for columns in 3, 4, 5, 6:
        np.c_[scan, rng.integers(32, size=2520), rng.random(2520)][:, :columns].astype("f4").tofile(
            path
        )
        assert count_columns(np.fromfile(path, "f4")) == columns
    for values, message in (
        (
            np.float32([10, 0, -1, 20, 0, 11, 1, -1, 30, 1, 12, 2, -1, 40, 2, 13, 3, -1, 50, 3]),
            "toml",
        ),
        (rng.random(6000, np.float32), "dataset.toml"),
        (scan.astype(np.float64) * 1.1, "float32"),
    ):
        values.tofile(path)
        with pytest.raises(bw.InputError, match=message):
            bw.open_dataset(tmp_path)[0].points  # noqa: B018
    scan[:, [3, 0, 1, 2]].tofile(path)
    (tmp_path / "dataset.toml").write_text('columns = ["intensity", "x", "y", "z"]')
    assert_allclose(bw.open_dataset(tmp_path)[0].points, scan)


def test_map_coordinates_are_refused(scan, tmp_path):
    np.save(tmp_path / "a.npy", scan + np.array([5e5, 4e6, 0, 0]))
    with pytest.raises(bw.InputError, match="around the sensor"):
        read_cloud(tmp_path / "a.npy")


@pytest.mark.parametrize(
    ("name", "count"), [("lamppost_ascii", 1771), ("milk_compressed_rgba", 12575)]
)
def test_pcls_own_files(name, count, real_data):
    assert read_cloud(real_data(f"own/pcd/{name}.pcd")).shape == (count, 3)


@pytest.mark.parametrize(
    ("name", "least"), [("openpcdet", 400), ("sustechpoints", 5), ("labelcloud", 3000)]
)
def test_real_projects_have_their_boxes_on_points(name, least, real_data):
    for frame in bw.open_dataset(real_data(f"own/{name}"), "all"):
        assert bw.ops.points_in_boxes(frame.points, frame.boxes).sum(1).min() >= least
        assert len(frame.cameras) == 3 * (name == "sustechpoints")


ROWS = ["1.5 -2 0.25 4 2 1.5 -0.5 traffic cone", "7 8 9 3 2 1 3 Vélo"]
CLEAN = "\n".join(ROWS) + "\n"
HEADER = "x y z length width height yaw class"


def cells(separator, rows=ROWS):
    return "\n".join(separator.join(row.split(" ", 7)) for row in rows)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff\r\n" + CLEAN.replace("\n", "  \r\n\r\n"),
        CLEAN.replace(" ", "\t ").replace("traffic\t ", "traffic "),
        CLEAN.replace("traffic cone", '"traffic cone"'),
        CLEAN.replace(".", ","),
        unicodedata.normalize("NFD", CLEAN),
        "# format: [x y z dx dy dz heading_angle category_name]\n" + CLEAN,
        f"{HEADER.title()}\n{CLEAN}",
        *(cells(separator, [HEADER, *ROWS]) for separator in (",", ", ", ";", "\t")),
        cells(";").replace(".", ",") + ";;\n;;;;;;;\n",
        cells(",") + ",\n,,,,,,,\n",
        "# class x y z w l h yaw\ntraffic cone 1.5 -2 0.25 2 4 1.5 -0.5\nVélo 7 8 9 2 3 1 3",
    ],
)
def test_labels_as_people_save_them(text, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text.encode())
    boxes = read_boxes(path)
    assert boxes.names == ["traffic cone", "Vélo"]
    assert boxes.geometry.tolist() == [[1.5, -2, 0.25, 4, 2, 1.5, -0.5], [7, 8, 9, 3, 2, 1, 3]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("1 2 3 4 5 6 Car", "line 1: expected the 8 fields"),
        ("1 2 3 4 5 6 7 Car 12", "header row"),
        ("1 2 3 4 5 6 7 0.5 0.1 Car", "header row"),
        ("Car 1 2 3 4 5 6 7", "x must be a number, not 'Car'"),
        ("\n1 2 nan 4 5 6 7 Car", "line 2: z must be a finite number"),
        ("1,5,2,3,4,5,6,7,Car", "found 9"),
        ("x y z l w h angle class\n", "lacks yaw"),
        ("x y z l w h class\n", "lacks yaw"),
        ("1 2 3 4 5 6 7 V\udce9lo", "UTF-8"),
    ],
)
def test_labels_that_are_unclear_name_the_cause(text, message, tmp_path):
    (path := tmp_path / "a.txt").write_bytes(text.encode(errors="surrogateescape"))
    with pytest.raises(bw.InputError, match=rf"a\.txt.*{message}"):
        read_boxes(path)


@pytest.mark.parametrize("name", ["Car", "7", "type 2", 'a "b", c', "a;b;c", "a #1", "<script>"])
@pytest.mark.parametrize(
    "extras", [{}, {"track_ids": np.array([5]), "velocities": np.ones((1, 2))}]
)
def test_results_come_back_as_written(name, extras, tmp_path):
    boxes = bw.Boxes(np.ones((1, 7)), np.array([0]), (name,), np.array([1e-7]), **extras)
    (path := tmp_path / "a.txt").write_text(result_rows(boxes))
    assert repr(read_boxes(path, results=True)) == repr(boxes)


def test_labelclouds_three_forms_agree(tmp_path):
    box, path = np.array([[1, 2, 3, 4, 2, 1, -2.0]]), tmp_path / "a.json"
    centred = {"centroid": dict(x=1, y=2, z=3), "dimensions": dict(length=4, width=2, height=1)}  # noqa: C408
    forms = {
        "centroid_abs": centred | {"rotations": {"x": 0, "y": 0, "z": 360 + np.degrees(-2)}},
        "centroid_rel": centred | {"rotations": {"x": 0, "y": 0, "z": -2}},
        "vertices": {"vertices": bw.geometry.corners(box)[0, [2, 1, 0, 3, 6, 5, 4, 7]].tolist()},
    }
    for form, fields in forms.items():
        path.write_text(json.dumps({"objects": [{"name": "cart", **fields}]}))
        if form == "centroid_abs":
            with pytest.raises(bw.InputError, match="degrees or radians"):
                read_labelcloud(path)
        (tmp_path / "_classes.json").write_text(json.dumps({"format": form}))
        assert_allclose(read_labelcloud(path).geometry, box)


@pytest.fixture
def twelve(tmp_path):
    for folder in "points", "labels", "ImageSets":
        (tmp_path / folder).mkdir()
    for number in range(12):
        np.save(tmp_path / f"points/scan {number}.npy", np.ones((9, 3)))
        (tmp_path / f"labels/scan {number}.txt").touch()
    return tmp_path


def numbers(root, split=None):
    return [int(name.split()[1]) for name in bw.open_dataset(root, split).ids]


def test_a_split_that_is_not_listed_keeps_neighbours_together(twelve):
    assert (numbers(twelve), numbers(twelve, "train")) == ([10, 11], list(range(10)))
    rows = [f"scan {k},drive {k % 6},{-k}" for k in range(12)]
    (twelve / "frames.txt").write_text("\n".join(["id,scene,timestamp", *rows]))
    assert numbers(twelve) == [11, 5] and bw.open_dataset(twelve)[0].timestamp == -11
    (twelve / "ImageSets/val.txt").write_bytes(b"\xef\xbb\xbfscan 3 \r\n\r\n")
    assert numbers(twelve) == [3] and len(numbers(twelve, "train")) == 11
    (twelve / "ImageSets/val.txt").write_text("id\nscan 3")
    with pytest.raises(bw.InputError, match=r"val\.txt, line 1: no frame has the id 'id'"):
        bw.open_dataset(twelve)


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        ("id,timestamp", "scan {0},{0}00000", "time_unit"),
        ("id,timestamp", "scan {0},1", "that timestamp twice"),
        ("id,timestamp,x,y,z", "scan {0},{0},0,0,0", "a pose needs"),
        ("id,timestamp,x,y,z,qw,qx,qy,qz", "scan {0},{0},0,0,0,0,0,0,0", "unit quaternion"),
        ("id,scene", "scan 1{0},a", "no row for frame scan 0"),
        ("", "scan {0},{0}", "must name the columns"),
    ],
)
def test_a_wrong_list_of_frames_is_named(header, row, message, twelve):
    (twelve / "frames.txt").write_text("\n".join([header, *map(row.format, range(12))]))
    with pytest.raises(bw.InputError, match=rf"frames\.txt.*{message}"):
        bw.open_dataset(twelve)


def test_what_spreadsheets_do_to_cells(tmp_path):
    header, path = "x,y,z,l,w,h,yaw,class,track_id\n", tmp_path / "a.txt"
    path.write_text(f"{header}1,2,3,4,5,6,0,car\0,7.0\n# a note")
    assert (read_boxes(path).names, read_boxes(path).track_ids.tolist()) == (["car"], [7])
    for error in "#DIV/0!", "#N/A", "#NAME?":
        path.write_text(f"{header}{error},2,3,4,5,6,0,car,7")
        with pytest.raises(bw.InputError, match="line 2: x must be a number"):
            read_boxes(path)


def test_a_file_has_one_separator(tmp_path):
    path = yard(tmp_path, 1) / "labels/0.txt"
    rows = ["9 0 0 4 2 1 0 cart", "9\t3\t0\t4\t2\t1\t0\tcart", "9 6 0 4 2 1 0 a,b,c,d,e"]
    path.write_text("\n".join([rows[0], *rows]))
    assert bw.open_dataset(tmp_path)[0].boxes.names == ["cart", "cart", "cart", "a,b,c,d,e"]
