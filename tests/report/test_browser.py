"""The report and the viewer in a real browser."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
from support import as_folder

import boxwright as bw
from boxwright.data.io.rows import result_rows
from boxwright.layouts import read_results

NAME = "<script>document.title='run'</script>$_$"


@pytest.fixture(scope="module")
def browser():
    if not (program := os.environ.get("BOXWRIGHT_BROWSER") or shutil.which("chromium")):
        pytest.skip("there is no chromium, and BOXWRIGHT_BROWSER names no other")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--enable-unsafe-swiftshader"])


@pytest.fixture
def page(browser):
    """Records every address that it is asked for, and fetches only this machine's."""
    page = browser.new_page(viewport={"width": 900, "height": 600})
    page.asked = []

    def route(wanted):
        own = wanted.request.url.startswith(("file:", "http://127.0.0.1:"))
        page.asked += [] if own else [wanted.request.url]
        wanted.continue_() if own else wanted.abort()

    page.route("**/*", route)
    yield page
    page.close()


@pytest.fixture
def named(streets, tmp_path):
    """A dataset and its predictions, in which every box has the class NAME."""
    frames = [
        replace(
            f, points=f.points[::9], boxes=bw.Boxes(f.boxes.geometry[:2], np.zeros(2, int), (NAME,))
        )
        for f in bw.open_dataset(streets)
    ]
    (found := tmp_path / "found").mkdir()
    for frame in frames:
        boxes = replace(frame.boxes, scores=np.array([0.9, 0.4]))
        (found / f"{frame.id}.txt").write_text(result_rows(boxes))
    return as_folder(frames, tmp_path / "data"), found


@pytest.mark.parametrize("predicted", [True, False])
def test_the_report_is_whole_by_itself_and_names_stay_text(predicted, named, page, run, tmp_path):
    command = "view", *named[: 1 + predicted], "--out", (path := tmp_path / "report.html")
    run(*command)
    run(*command)
    page.goto(path.as_uri())
    assert NAME in page.inner_text("table >> nth=" + ("0" if predicted else "2"))
    assert page.locator("script").count() == 0 and page.title() == "data: Boxwright report"
    widths = page.eval_on_selector_all("img", "all => all.map(image => image.naturalWidth)")
    assert len(widths) == 3 + predicted and min(widths) > 500 and not page.asked
    path.write_text("mine")
    assert "--force" in run(*command, status=2)


@pytest.fixture
def viewer(named):
    pytest.importorskip("viser")
    from boxwright.report.viewer import Viewer

    results = read_results(bw.open_dataset(named[0]), named[1])
    yield (viewer := Viewer(results.dataset, results, 0))
    viewer.server.stop()


def test_the_viewers_sliders_change_what_is_shown(viewer, page):
    from playwright.sync_api import expect

    page.goto(viewer.address)
    status, ids = page.locator("textarea").first, viewer.dataset.ids
    expect(status).to_have_value(f"{ids[0]}: 2 labels, 2 predictions", timeout=60_000)
    for place, value in enumerate(("2", "0.5")):
        page.locator("input.mantine-NumberInput-input").nth(place).fill(value)
    expect(status).to_have_value(f"{ids[2]}: 2 labels, 1 predictions", timeout=60_000)
    assert page.title() != "run" and not page.asked


def test_the_viewer_answers_only_its_own_page(viewer):
    from websockets.exceptions import InvalidStatus
    from websockets.sync.client import connect

    address = viewer.address.replace("http", "ws")
    assert viewer.server.get_host() == "127.0.0.1" and viewer.server.request_share_url() is None
    with pytest.raises(InvalidStatus, match="403"):
        connect(address, origin="https://elsewhere.example", proxy=None)
