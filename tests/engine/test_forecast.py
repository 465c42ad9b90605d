import itertools
import re
from types import SimpleNamespace

import pytest
from support import SETTINGS

from boxwright.engine.training import loop
from boxwright.engine.training.forecast import Forecast


@pytest.mark.parametrize(
    ("pace", "told_at", "rest"),
    [(0.02, 252, "15 s"), (0.5, 112, "7 min"), (16, 104, "4.0 h"), (600, 103, "6.2 days")],
)
def test_it_is_told_once_and_leaves_out_the_slow_first_steps(pace, told_at, rest):
    forecast, told = Forecast(100, 1000), []
    assert forecast.rest(100) == ""
    for done in range(101, 1001):
        if forecast.step(done, 50 * min(done, 102) + pace * (done + 1e-6 * done)):
            told.append((done, forecast.rest(done)))
    assert told == [(told_at, rest)] and forecast.rest(1000) == ""


def test_train_prints_it_where_there_is_no_terminal(run, streets, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "time", SimpleNamespace(monotonic=itertools.count().__next__))
    longer = "--set", "train.epochs=8"
    printed = run(
        "train", "centerpoint-kitti-small", streets, "--out", tmp_path, *SETTINGS, *longer
    )
    assert re.findall(r"The other (\d+) steps will take about \d+ s", printed) == ["12"]
    assert re.search(r"step 20/24, loss [\d.]+, about \d+ s left\n", printed)
