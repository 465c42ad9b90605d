"""The 3D viewer: a small web server that only this machine's browsers can reach."""

import re
from functools import lru_cache, partial
from threading import Lock
from typing import Any
from unittest.mock import patch

import numpy as np
from matplotlib import colormaps
from scipy.spatial.transform import Rotation

from boxwright.data import Dataset, Frame
from boxwright.errors import InputError, optional
from boxwright.geometry import BOX_EDGES, Boxes, corners
from boxwright.layouts.results import Results
from boxwright.report.pictures import FOUND, LABEL, camera_picture, shown_points

_EDGES = np.array([*BOX_EDGES, (0, 7), (3, 4)])  # with a cross on the front
_TRAIL = 20  # frames
_MOST_TEXTS = 100


class Viewer:
    def __init__(self, dataset: Dataset, results: Results | None, port: int) -> None:
        self.dataset = dataset
        self.results = results
        self._lock = Lock()
        self.server = _private_server(port)
        self.address = f"http://127.0.0.1:{self.server.get_port()}"
        self._frame = lru_cache(2 * _TRAIL)(dataset.__getitem__)
        self._drawn: list[Any] = []
        gui = self.server.gui
        gui.configure_theme(
            show_logo=False, show_share_button=False, dark_mode=True, control_width="large"
        )
        self.place = gui.add_slider(
            "Frame", 0, max(len(dataset) - 1, 1), 1, 0, disabled=len(dataset) < 2
        )
        self.status = gui.add_text("Showing", "", multiline=True, disabled=True)
        self.threshold = gui.add_slider("Least score", 0.0, 1.0, 0.01, 0.3, visible=bool(results))
        layers = ["Points", "Labels", "Predictions", "Names", "Tracks", "Cameras"]
        if not results:
            layers.remove("Predictions")
        self.layers = {name: gui.add_checkbox(name, True) for name in layers}
        for control in self.place, self.threshold, *self.layers.values():
            control.on_update(lambda _: self.draw())
        self._reach = self._aim()
        self.draw()

    def _aim(self) -> float:
        """Look at the first frame from behind and above, and return its extent."""
        points = shown_points(self.dataset, 0)
        middle = np.median(points[:, :3], 0) if len(points) else np.zeros(3)
        reach = (
            float(np.quantile(np.linalg.norm(points[:, :3] - middle, axis=1), 0.9))
            if len(points)
            else 40.0
        )
        self.server.initial_camera.position = tuple(middle + reach * np.array([-1.1, 0, 0.8]))
        self.server.initial_camera.look_at = tuple(middle)
        return reach

    def draw(self) -> None:
        with self._lock, self.server.atomic():
            while self._drawn:
                self._drawn.pop().remove()
            try:
                self.status.value = self._draw(self.place.value)
            except InputError as error:
                self.status.value = str(error)

    def _draw(self, index: int) -> str:
        frame = self._frame(index)
        scene = self.server.scene
        on = {k: v.value for k, v in self.layers.items()}
        found = self._found(index)
        if on["Points"] and len(points := shown_points(self.dataset, index)):
            low, high = np.quantile(points[:, 2], [0.02, 0.98])
            colours = colormaps["cividis"](0.3 + 0.7 * (points[:, 2] - low) / (high - low + 1e-6))
            options = {"point_size": self._reach / 350, "precision": "float32"}
            self._drawn.append(
                scene.add_point_cloud("points", points[:, :3], colours[:, :3], **options)
            )
        for name, boxes, colour in ("Labels", frame.boxes, LABEL), ("Predictions", found, FOUND):
            if on.get(name) and boxes:
                self._lines(name, corners(boxes.geometry)[:, _EDGES], colour)
                for k, text in enumerate(_texts(boxes)[: _MOST_TEXTS * on["Names"]]):
                    top = boxes.geometry[k, :3] + [
                        0,
                        0,
                        boxes.geometry[k, 5] / (2 if boxes is found else -2),
                    ]
                    self._drawn.append(
                        scene.add_label(f"{name} {k}", text, position=top, font_screen_scale=0.7)
                    )
                if on["Tracks"] and boxes.track_ids is not None:
                    self._lines(f"{name} tracks", self._trails(index, boxes is found), colour)
        if on["Cameras"]:
            self._cameras(
                frame,
                frame.boxes if on["Labels"] else None,
                found if on.get("Predictions") else None,
            )
        counts = f"{len(frame.boxes or ())} labels"
        if self.results:
            counts += f", {len(found or ())} predictions"
        return f"{frame.id}: {counts}"

    def _found(self, index: int) -> Boxes | None:
        boxes = self.results.boxes(index) if self.results else None
        return None if boxes is None else boxes[boxes.scores >= self.threshold.value]

    def _lines(self, name: str, segments: Any, colour: str) -> None:
        rgb = tuple(bytes.fromhex(colour[1:]))
        style = {"thickness": 2, "thickness_units": "screen"}
        if np.size(segments):
            ends = np.reshape(segments, (-1, 2, 3))
            self._drawn.append(self.server.scene.add_line_segments(name, ends, rgb, **style))

    def _trails(self, index: int, predicted: bool) -> list[Any]:
        """Where each of this frame's objects was in the frames before it, as line segments."""
        now = self._frame(index)
        segments = []
        later = dict[int, Any]()
        for earlier in range(index, max(index - _TRAIL, -1), -1):
            frame = self._frame(earlier)
            boxes = self._found(earlier) if predicted else frame.boxes
            if frame.scene != now.scene:
                break
            if boxes is not None and boxes.track_ids is not None:
                centres = boxes.to_world(now.motion_since(frame)[0]).geometry[:, :3]
                for track, centre in zip(boxes.track_ids.tolist(), centres, strict=True):
                    if track in later or earlier == index:
                        segments.append([later.get(track, centre), centre])
                        later[track] = centre
        return segments

    def _cameras(self, frame: Frame, labels: Boxes | None, found: Boxes | None) -> None:
        for k, (name, camera) in enumerate(frame.cameras.items()):
            if picture := camera_picture(camera, labels, found, 640):
                pose = np.linalg.inv(camera.cam_from_lidar)
                width, height = camera.size
                pixels = np.asarray(picture)
                self._drawn += [
                    self.server.gui.add_image(pixels, label=name, format="jpeg"),
                    self.server.scene.add_camera_frustum(
                        f"camera {k}",
                        2 * np.arctan(height / 2 / camera.image_from_cam[1, 1]),
                        width / height,
                        scale=self._reach / 40,
                        color=(200, 200, 200),
                        wxyz=Rotation.from_matrix(pose[:3, :3]).as_quat()[[3, 0, 1, 2]],
                        position=pose[:3, 3],
                    ),
                ]


def _texts(boxes: Boxes) -> list[str]:
    texts = boxes.names
    if boxes.track_ids is not None:
        texts = [
            f"{text} #{track % 10**6}" for text, track in zip(texts, boxes.track_ids, strict=True)
        ]
    if boxes.scores is not None:
        texts = [f"{text} {score:.2f}" for text, score in zip(texts, boxes.scores, strict=True)]
    return texts


def _private_server(port: int) -> Any:
    """As it comes, viser answers any web page's socket, and opens a public tunnel when asked."""
    viser = optional("viser", "view")
    sockets = optional("websockets.asyncio.server", "view")
    own = [re.compile(r"http://(127\.0\.0\.1|localhost):\d+")]

    class Server(viser.ViserServer):  # type: ignore[misc, name-defined]
        def request_share_url(self, verbose: bool = True) -> None:
            return None

    with patch.object(sockets, "serve", partial(sockets.serve, origins=own)):
        return Server("127.0.0.1", port, "Boxwright", verbose=False)
