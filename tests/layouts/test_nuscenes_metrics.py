import json

import numpy as np
import pytest
from scipy.optimize import linear_sum_assignment
from support import assert_same_figures, labels_as_results

import boxwright as bw
from boxwright.metrics.clear_mot import cheapest_assignment


@pytest.fixture
def score(run, tmp_path):
    def scored(root, results, *options):
        (tmp_path / "results.json").write_text(json.dumps(results))
        run("eval", root, tmp_path / "results.json", "--json", tmp_path / "scores.json", *options)
        return json.loads((tmp_path / "scores.json").read_text())

    return scored


@pytest.mark.parametrize(
    "name", ["centerpoint-detections", "sparse-detections", "centerpoint-tracks"]
)
def test_real_results_get_the_devkits_figures(name, real_data, score):
    root = real_data("nuscenes-val")
    results, expected = (
        json.loads((root / f"results/{name}{end}.json").read_text()) for end in ("", ".expected")
    )
    assert_same_figures(score(root, results), expected)


def spoilt(results, rng):
    """Misses, duplicates, tied scores, swapped and shared ids, unknown velocities, any order."""
    frames = {}
    for token in rng.permutation(list(results["results"])).tolist():
        boxes = results["results"][token]
        rows = [*rng.permutation(len(boxes))[4:], *rng.integers(len(boxes), size=9)]
        frames[token] = [dict(boxes[i]) for i in rows]
        for place, box in enumerate(frames[token], start=2 - len(rows)):
            box["translation"] = (box["translation"] + rng.normal(0, 0.7, 3)).tolist()
            box["size"] = (box["size"] * rng.uniform(0.7, 1.3, 3)).tolist()
            box["rotation"] = (box["rotation"] + rng.normal(0, 0.3, 4)).tolist()
            box["velocity"] = [np.nan if rng.random() < 0.1 else rng.normal(), 0]
            kind = "tracking" if "tracking_id" in box else "detection"
            box[f"{kind}_score"] = round(rng.random(), 1)
            if kind == "tracking" and (-8 < place < 0 or rng.random() < 0.1):
                box["tracking_id"] = f"stray {rng.integers(40)}"
            if kind == "detection" and rng.random() < 0.3:
                box["attribute_name"] = "vehicle.stopped"
    return results | {"results": frames}


def park_cycles_in_racks(tables, share):
    """Give some labelled cycles a tilted rack around them, and return how many."""
    with tables.editing("category") as rows:
        cycles = {row["token"] for row in rows if "cycle" in row["name"]}
        rows.append({"token": "rack", "name": "static_object.bicycle_rack"})
    with tables.editing("instance") as rows:
        cycles = {row["token"] for row in rows if row["category_token"] in cycles}
        rows.append({"token": "rack", "category_token": "rack"})
    rack = {"instance_token": "rack", "prev": "", "next": "", "attribute_tokens": []}
    rack |= {"size": [1, 3, 2], "rotation": [0.9, 0.2, 0.1, 0.3]}
    with tables.editing("sample_annotation") as rows:
        parked = [row for row in rows if row["instance_token"] in cycles][:: round(1 / share)]
        rows += [row | rack | {"token": f"rack {i}"} for i, row in enumerate(parked)]
    return len(parked)


@pytest.mark.parametrize("tracks", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_the_devkit_agrees_on_awkward_results(tracks, seed, tables, devkit, score, tmp_path):
    assert park_cycles_in_racks(tables, 0.3)
    results = spoilt(labels_as_results(tables.root, tracks), np.random.default_rng(seed))
    ours = score(tables.root, results)
    devkit("scores", tables.root, tmp_path / "results.json", tmp_path / "theirs.json")
    assert_same_figures(ours, json.loads((tmp_path / "theirs.json").read_text()))


def test_labels_score_perfectly(drives, score):
    scores = score(drives, labels_as_results(drives))
    assert scores["mean_dist_aps"]["car"] == pytest.approx(1)
    assert max(scores["label_tp_errors"]["car"].values()) < 1e-9
    scores = score(drives, labels_as_results(drives, tracks=True))
    assert scores["amota"] == 1 and scores["amotp"] < 1e-9 and scores["ids"] == scores["fn"] == 0


def test_cycles_in_a_rack_do_not_count(drives, tables, score):
    results = labels_as_results(drives, tracks=True)
    assert score(drives, results)["label_metrics"]["gt"]["bicycle"] > 0
    park_cycles_in_racks(tables, 1)
    assert np.isnan(score(tables.root, results)["label_metrics"]["gt"]["bicycle"])


def test_one_renamed_track_is_one_switch(drives, score):
    results = labels_as_results(drives, tracks=True)
    frames, dataset = list(results["results"].values()), bw.open_dataset(drives)
    cars = dataset[3].boxes.relabelled(["car"])
    nearest = str(cars.track_ids[np.hypot(*cars.geometry[:, :2].T).argmin()])
    for box in (box for boxes in frames[3:6] for box in boxes if box["tracking_id"] == nearest):
        box["tracking_id"] = 1234
    scores = score(drives, results)
    assert (scores["ids"], scores["fp"], scores["fn"]) == (1, 0, 0)


def test_no_predictions_score_zero(drives, score):
    scores = score(drives, {"results": {token: [] for token in bw.open_dataset(drives).ids}})
    assert scores["nd_score"] == scores["mean_ap"] == scores["amota"] == scores["recall"] == 0
    assert scores["amotp"] == 2 and scores["fn"] > 100


@pytest.mark.parametrize("tracks", [False, True])
def test_some_frames_score_as_tables_cut_to_them(tracks, tables, score, rng):
    results = spoilt(labels_as_results(tables.root, tracks), rng)
    kept = bw.open_dataset(tables.root).ids[2:9]
    (tables.root / "some.txt").write_text("\n".join(kept))
    by_split = score(tables.root, results, "--split", "some")
    assert by_split != score(tables.root, results)
    results["results"] = {k: boxes for k, boxes in results["results"].items() if k in kept}
    assert_same_figures(score(tables.root, results, "--partial"), by_split, 0)


def test_a_dataset_with_its_own_categories_is_scored_on_them(tables, score):
    with tables.editing("category") as rows:
        for row in rows:
            row["name"] = row["name"].split(".")[-1].replace("car", "forklift")
    assert (
        score(tables.root, labels_as_results(tables.root))["label_aps"]["forklift"]["0.5"] > 0.999
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"detection_name": "dog"}, "unknown detection_name 'dog'; it must be one of car, truck"),
        ({"attribute_name": "asleep"}, "unknown attribute_name 'asleep'"),
        ({"translation": [0, np.nan, 0]}, "NaN, Infinity or null - at `[2].translation[1]`"),
        ({"detection_score": -np.inf}, "NaN, Infinity or null - at `[2].detection_score`"),
        ({"size": [1, 2]}, "at `[2].size`"),
        ({"size": [1, -2, 1]}, "a negative size"),
        ({"sample_token": "other"}, "sample_token is other"),
    ],
)
def test_a_bad_box_is_named(change, message, drives, run, tmp_path):
    results, token = labels_as_results(drives), bw.open_dataset(drives).ids[4]
    results["results"][token][2] |= change
    (path := tmp_path / "bad.json").write_text(json.dumps(results))
    printed = run("eval", drives, path, status=2)
    assert f"bad.json, sample {token}: " in printed and message in printed


def test_a_bad_file_is_named(drives, run, tmp_path):
    frames, path = labels_as_results(drives)["results"], tmp_path / "bad.json"
    first, *others = frames
    for results, message in [
        (frames | {first: frames[first][:1] * 501}, "has 501 boxes; the limit is 500"),
        (labels_as_results(drives, split="train")["results"], "results for another split"),
        (
            {k: frames[k] for k in others},
            f"1 of the 12 samples of split 'val' have no results, such as {first}",
        ),
        (frames | {"stranger": []}, "sample stranger is not in"),
        ([], "Expected `object`, got `array`"),
    ]:
        path.write_text(json.dumps({"results": results}))
        assert message in run("eval", drives, path, status=2)
    path.write_text(json.dumps({"results": frames})[:-9])
    assert "cut off" in run("eval", drives, path, status=2)
    assert "one JSON file" in run("eval", drives, tmp_path, status=2)


def test_assignment_is_as_cheap_as_scipys(rng):
    for rows, extra in rng.integers(0, 9, (200, 2)):
        costs = rng.integers(0, 5, (rows, rows + extra)) + rng.random() * rng.random((rows, 1))
        owners = cheapest_assignment(costs)
        columns = np.flatnonzero(owners >= 0)
        assert sorted(owners[columns]) == list(range(rows))
        assert costs[owners[columns], columns].sum() == pytest.approx(
            costs[linear_sum_assignment(costs)].sum()
        )
