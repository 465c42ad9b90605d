"""Figures for TensorBoard. Failing to write them never stops a run."""

import os
import time
from collections.abc import Mapping
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from boxwright.console import note


class Board:
    def __init__(self, folder: Path) -> None:
        self._folder, self._warned = folder, False
        self._file: Path | None = None

    def add(self, group: str, figures: Mapping[str, float], step: int) -> None:
        values = [Summary.Value(tag=f"{group}/{k}", simple_value=v) for k, v in figures.items()]
        events = [Event(step=step, summary=Summary(value=values))]
        if not self._file:
            self._file = self._folder / f"events.out.tfevents.{time.time_ns()}.{os.getpid()}"
            # This hides what an interrupted run recorded from here on.
            start = Event(step=step, session_log=SessionLog(status=SessionLog.START))
            events = [Event(file_version="brain.Event:2"), start, *events]
        try:
            self._folder.mkdir(exist_ok=True)
            with self._file.open("ab") as file:
                for event in events:
                    event.wall_time = time.time()
                    RecordWriter(file).write(event.SerializeToString())
        except OSError as error:
            if not self._warned:
                note(f"{self._folder}: will lack some figures ({error.strerror}).")
            self._file, self._warned = None, True  # nothing can be read past a torn record
