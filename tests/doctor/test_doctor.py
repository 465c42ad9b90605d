from types import SimpleNamespace

import pytest
import stand_in
import torch

import boxwright as bw
from boxwright.doctor import kernels, steps
from boxwright.ops import cpu, dispatch, norms

CPU = torch.device("cpu")


@pytest.mark.parametrize("name", kernels.CASES)
def test_each_kernel_is_its_twin(name, device):
    # Triton's interpreter has no bfloat16.
    outcome = kernels.check(name, torch.device(device), torch.float16 if device == "cpu" else None)
    assert not outcome.failed, outcome.text


def test_pooling_has_no_ties_to_raise_a_false_alarm_in_bfloat16():
    values = kernels.CASES["pillar pooling"]().inputs[0].bfloat16()
    assert all(len(column.unique()) == len(column) for column in values.T)


def test_spoiling_any_kernel_fails_a_check(monkeypatch):
    whole, users = {name: getattr(cpu, name) for name in cpu.__all__}, {}

    def noting(name):
        return lambda *arguments: (users.setdefault(name, case), whole[name](*arguments))

    monkeypatch.setattr(dispatch, "cpu", SimpleNamespace(**{name: noting(name) for name in whole}))
    for case in kernels.CASES:
        kernels.check(case, CPU)
    assert set(users) == set(whole)

    def spoilt(*arguments):
        whole[name](*arguments)
        last = arguments[-1].reshape(-1)
        last[:] = last[::-1].copy()

    # Numba would read out of bounds with spoilt tables of sites.
    for name in set(whole) - {"link_sites", "mark_sites", "rank_sites", "voxel_keys"}:
        monkeypatch.setattr(dispatch, "cpu", SimpleNamespace(**whole | {name: spoilt}))
        assert kernels.check(users[name], CPU).failed, name


def test_a_healthy_machine_passes_and_a_wrong_kernel_exits_with_1(run, monkeypatch):
    monkeypatch.setattr(steps, "_TIMED", 1)
    said = run("doctor")
    assert f"torch {torch.__version__.split('+')[0]}" in said and said.count(" ms") == 8
    assert said.endswith("Everything passed.\n")
    monkeypatch.setattr(steps, "RECIPES", {})
    monkeypatch.setattr(cpu, "points_in_boxes", lambda *arguments: arguments[-1].fill(True))
    monkeypatch.delattr(norms, "standardising")
    said = run("doctor", "--device", "cpu", status=1)
    assert "FAILED: AttributeError" in said and "Failed: points in boxes, batch norm" in said


def test_replays_are_checked(streets, monkeypatch):
    arguments = "centerpoint-kitti-small", bw.open_dataset(streets, "train"), CPU
    with stand_in.StandIn().installed():
        assert steps.check(*arguments).text.endswith("replays equal the eager steps")
        monkeypatch.setattr(stand_in.Graph, "replay", lambda _: None)
        outcome = steps.check(*arguments)
    assert outcome.failed and "no graph in training: a replay differed" in outcome.text
