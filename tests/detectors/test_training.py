import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file
from support import TINY
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.testing import assert_close

import boxwright as bw
from boxwright.detectors import trainer
from boxwright.detectors.recipes import load_recipe
from boxwright.engine.training import loop
from boxwright.engine.training.batches import Batches
from boxwright.engine.training.run_folder import RunFolder


def train(data, out, *changes, **options):
    recipe = load_recipe("centerpoint-kitti-small", [*TINY, *changes])
    return trainer.train(recipe, data, out, device="cpu", **options)


def interrupt(data, out, monkeypatch, **options):
    """Start a run that saves after every step, and stop it before its fifth."""
    whole = Batches.__getitem__

    def until_four(batches, step):
        if step == 4:
            raise KeyboardInterrupt
        return whole(batches, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "_interval", lambda *_: -1)
        patch.setattr(Batches, "__getitem__", until_four)
        train(data, out, **options)


def test_it_learns_to_find_cars(copy, tmp_path):
    (copy / "ImageSets/val.txt").write_text((copy / "ImageSets/train.txt").read_text())
    changes = "model.pillar_size=0.4", "train.epochs=120", "train.learning_rate=0.02"
    widths = "model.head_channels=16", "model.neck.channels=[16, 32]", "model.neck.depths=[1, 1]"
    train(copy, tmp_path, *changes, *widths, "augment={rotation=0, mirror_y=0, scale=[1, 1]}")
    detector, overlaps = bw.load(tmp_path, "cpu"), []
    for frame in bw.open_dataset(copy):
        cars, found = frame.boxes.relabelled(["Car"]), detector.detect(frame)
        overlaps.extend(bw.ops.iou_3d(cars, found[found.scores > 0.2]).max(1, initial=0))
    assert np.median(overlaps) > 0.7


def test_an_interrupted_run_ends_with_the_same_weights(
    streets, model_file, tmp_path, monkeypatch, capsys
):
    interrupt(streets, tmp_path, monkeypatch)
    for changes, options, cause in (["train.epochs=3"], {}, "recipe"), ([], {"seed": 1}, "seed"):
        with pytest.raises(bw.InputError, match=f"unfinished run that differs in its {cause}"):
            train(streets, tmp_path, *changes, **options)
    train(streets, tmp_path, workers=1)
    assert "from step 4" in capsys.readouterr().err
    assert_close(load_file(tmp_path / "model.safetensors"), load_file(model_file), rtol=0, atol=0)
    assert RunFolder(tmp_path).finished


def test_a_finished_model_stays_until_its_forced_replacement_is_whole(
    streets, model_file, tmp_path, monkeypatch
):
    model = tmp_path / "model.safetensors"
    shutil.copy(model_file, model)
    with pytest.raises(bw.InputError, match=r"finished run.*--force"):
        train(streets, tmp_path, seed=1)
    interrupt(streets, tmp_path, monkeypatch, seed=1, force=True)
    assert model.read_bytes() == model_file.read_bytes()
    train(streets, tmp_path, seed=1, force=True)
    assert model.read_bytes() != model_file.read_bytes()


def test_a_run_continues_on_a_moved_dataset_but_not_on_another(
    streets, copy, tmp_path, monkeypatch
):
    interrupt(streets, tmp_path / "run", monkeypatch)
    name = "training/label_2/000000.txt"
    (copy / name).write_text("")
    with pytest.raises(bw.InputError, match="differs in its frames"):
        train(copy, tmp_path / "run")
    shutil.copy(streets / name, copy / name)
    assert train(copy, tmp_path / "run")


def test_a_torn_checkpoint_is_named(streets, tmp_path):
    RunFolder(tmp_path).checkpoint.write_bytes(b"torn")
    with pytest.raises(bw.InputError, match=r"checkpoint\.safetensors: not a model.*--force"):
        train(streets, tmp_path)
    assert train(streets, tmp_path, force=True)


@pytest.mark.parametrize(
    "damage", [lambda b: b[:999], lambda b: b[:-999] + bytes(range(111)) * 9, lambda b: b""]
)
def test_a_torn_checkpoint_costs_one_interval(
    damage, streets, model_file, tmp_path, monkeypatch, capsys
):
    interrupt(streets, tmp_path, monkeypatch)
    checkpoint = RunFolder(tmp_path).checkpoint
    checkpoint.write_bytes(damage(checkpoint.read_bytes()))
    train(streets, tmp_path)
    said = capsys.readouterr().err
    assert "Going back to the checkpoint before it" in said and "from step 3" in said
    assert (tmp_path / "model.safetensors").read_bytes() == model_file.read_bytes()


def test_a_full_disk_costs_what_could_not_be_saved(
    streets, model_file, tmp_path, monkeypatch, capsys
):
    interrupt(streets, tmp_path, monkeypatch)
    opened = Path.open

    def full(path, mode="r", *others, **named):
        is_full = set(mode) & set("wa") and "recipe" not in path.name
        return opened(Path("/dev/full") if is_full else path, mode, *others, **named)

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"model\.safetensors"):
        patch.setattr(Path, "open", full)
        train(streets, tmp_path)
    said = capsys.readouterr().err
    assert "step 6 could not be saved (No space left" in said and "lack some figures" in said
    train(streets, tmp_path)
    assert "from step 4" in capsys.readouterr().err
    assert (tmp_path / "model.safetensors").read_bytes() == model_file.read_bytes()


def test_a_run_of_a_newer_format_is_refused_and_kept(streets, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "FORMAT", 99)
        interrupt(streets, tmp_path, monkeypatch)
    with pytest.raises(bw.InputError, match=r"checkpoint\.safetensors: has format 99"):
        train(streets, tmp_path)
    assert RunFolder(tmp_path).previous.exists()


def test_an_index_of_a_newer_format_is_refused(drives, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bw.open_dataset(drives)
    next(tmp_path.rglob("manifest.json")).write_text('{"format": 99}')
    with pytest.raises(bw.InputError, match=f"{tmp_path}.*: has format 99"):
        bw.open_dataset(drives)


def test_norm_statistics_stop_changing_when_the_recipe_says(streets, tmp_path):
    train(streets, tmp_path, "train.batch_norm_until=0.5")
    assert load_file(tmp_path / "model.safetensors")["head.shared.norm.num_batches_tracked"] == 3


def test_one_folder_takes_one_run_at_a_time(streets, tmp_path):
    with RunFolder(tmp_path).claimed(), pytest.raises(bw.InputError, match="another process"):
        train(streets, tmp_path)


def test_tensorboard_gets_losses_and_scores(streets, tmp_path):
    train(streets, tmp_path, "train.validate_every=1")
    events = EventAccumulator(str(RunFolder(tmp_path).logs)).Reload()
    assert [event.step for event in events.Scalars("val/Car/3d")] == [3, 6]
    assert events.Scalars("train/loss")[0].value > 0


def test_a_diverged_run_stops_and_leaves_no_model(streets, tmp_path):
    with pytest.raises(bw.InputError, match=r"not finite \d+ times in a row"):
        train(streets, tmp_path, "train.learning_rate=1e9", "train.epochs=30")
    assert not RunFolder(tmp_path).model.exists()


@pytest.mark.parametrize("name", ["calib/000008.txt", "label_2/000008.txt", "velodyne/000008.bin"])
def test_a_broken_validation_frame_fails_before_the_first_step(name, copy, tmp_path, monkeypatch):
    (copy / "training" / name).unlink()
    monkeypatch.delattr(Batches, "__getitem__")
    with pytest.raises(bw.InputError, match=name):
        train(copy, tmp_path / "run")


def test_a_bad_file_met_by_a_worker_gives_the_plain_message(copy, tmp_path):
    (copy / "training/velodyne/000003.bin").write_bytes(bytes(7))
    with pytest.raises(bw.InputError, match=r"^\S*000003\.bin: 7 bytes"):
        train(copy, tmp_path / "run", "augment.paste={}", workers=1, checked=False)


def test_without_split_lists_all_frames_train(copy, tmp_path, capsys):
    shutil.rmtree(copy / "ImageSets")
    assert train(copy, tmp_path / "run") is None
    notes = capsys.readouterr().err
    assert "all 9 frames" in notes and str(copy / "ImageSets/val.txt") in notes


def test_one_frame_and_an_empty_validation_split(copy, tmp_path, capsys):
    (copy / "ImageSets/train.txt").write_text("000000\n")
    (copy / "ImageSets/val.txt").write_text("")
    assert train(copy, tmp_path / "run", "train.batch_size=4") is None
    assert "validation is skipped" in capsys.readouterr().err
    assert RunFolder(tmp_path / "run").finished


def test_empty_and_unlabelled_frames(copy, tmp_path, capsys):
    for name in (
        "label_2/000000.txt",
        "velodyne/000001.bin",
        "label_2/000006.txt",
        "velodyne/000007.bin",
    ):
        (copy / "training" / name).write_bytes(b"")
    (copy / "training/label_2/000002.txt").unlink()
    assert train(copy, tmp_path / "run", "train.batch_size=1")
    notes = capsys.readouterr().err
    assert "000002.txt" in notes and "step 10/10" in notes and "Skipped" not in notes


def test_labels_of_other_classes_are_refused(streets, tmp_path):
    with pytest.raises(bw.InputError, match=r"no training label is of one of .*\(Boat\)"):
        train(streets, tmp_path, 'model.groups=[["Boat"]]', "augment.paste={}", "data.aliases={}")
