"""Running a step over and over: on a GPU, as checked CUDA graphs."""

from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch import Tensor, distributed

from boxwright.console import first_line, note
from boxwright.engine import devices
from boxwright.engine.graphs.graph import Graph, Step
from boxwright.engine.graphs.snapshots import Snapshot, allowances, mismatches
from boxwright.errors import switch
from boxwright.ops import probe
from boxwright.ops.workspace import Workspace


def why_no_graphs(device: torch.device) -> str:
    """Why this GPU's steps are not to be captured, or "" if they are."""
    if (wanted := switch("BOXWRIGHT_GRAPHS")) is False:
        return "BOXWRIGHT_GRAPHS is 0"
    if probe.triton_problem(device):
        return "the kernels run on the host"
    if not wanted and distributed.is_available() and distributed.is_initialized():
        return "they are untried with several GPUs (BOXWRIGHT_GRAPHS=1 switches them on)"
    return ""


class Replayed:
    """A step that a GPU replays as a graph for each set of input shapes. A CPU calls it
    within a workspace of its own.

    Each call has the effect of running the step once, and its inputs may be on any device. The
    first call with new shapes runs eagerly. So does the second, which then captures the graph, and
    replays it from the same state. If that fails or differs, all later calls run eagerly.

    The step must not wait for the host. `state` is all that it changes, which it must do in place.
    Whatever else decides its work must show in `mode`. Before there would be more than
    `most_graphs`, all are freed. With several processes, `in_any` says if a flag is set in any.
    """

    def __init__(
        self,
        step: Step,
        device: torch.device,
        state: Mapping[str, Tensor] | None = None,
        mode: Callable[[], Hashable] = tuple,
        most_graphs: int = 16,
        in_any: Callable[[bool], bool] = bool,
    ) -> None:
        self._step, self._device, self._state = step, device, state or {}
        self._mode, self._most_graphs, self._in_any = mode, most_graphs, in_any
        self._graphs: dict[Hashable, Graph] = {}
        self._on_gpu = devices.is_gpu(device)
        self._workspace = Workspace(frozen=not self._state)
        self.replays = 0  # that took the step's place
        self.why_eager = why_no_graphs(device) if self._on_gpu else "there is no GPU"
        if self._on_gpu:
            self._stream = torch.cuda.Stream(device)
            # One pool serves all graphs: they never overlap, and results are copied out at once.
            self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if not self._on_gpu:
            with self._workspace.active():
                return self._step(*inputs)
        with torch.cuda.device(self._device):
            if self.why_eager:
                return self._eagerly(inputs)
            key = self._mode(), *((tensor.shape, tensor.dtype) for tensor in inputs)
            if key not in self._graphs:
                if len(self._graphs) >= self._most_graphs:
                    self.release()
                self._graphs[key] = Graph(inputs, self._device)
                return self._eagerly(self._graphs[key].inputs)
            if not self._graphs[key].captured:
                return self._capture(self._graphs[key], inputs)
            self.replays += 1
            return self._graphs[key].replay(inputs)

    def release(self) -> None:
        """Give the graphs' memory back to the GPU. They are captured again when needed."""
        self._workspace = Workspace(frozen=not self._state)
        if self._graphs:
            torch.cuda.synchronize(self._device)
            self._graphs.clear()
            self._pool = torch.cuda.graph_pool_handle()  # a pool ends with its last graph
            torch.cuda.empty_cache()

    def _eagerly(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """On the stream of the captures, with the kernels compiled and the convolutions tuned."""
        inputs = [tensor.to(self._device, non_blocking=True) for tensor in inputs]
        self._stream.wait_stream(torch.cuda.current_stream())
        tuned, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
        try:
            with torch.cuda.stream(self._stream):
                outputs = self._step(*inputs)
        finally:
            torch.backends.cudnn.benchmark = tuned
            torch.cuda.current_stream().wait_stream(self._stream)
        return [tensor.clone() for tensor in outputs]

    def _capture(self, graph: Graph, inputs: Sequence[Tensor]) -> list[Tensor]:
        """Whatever comes of the graph, this leaves the eager step's state and gives its results.

        The eager steps come first, so that they do not need memory beside the graph's.
        """
        state = self._state
        generator = devices.generator_of(self._device)
        before = Snapshot.of(state, generator)

        def from_before() -> list[Tensor]:
            before.restore(state, generator)
            torch.cuda.empty_cache()  # a step that splits the last one's blocks can need more
            return self._eagerly(inputs)

        outputs = from_before()
        eager = Snapshot.of(state, generator, outputs)
        allowed = allowances(before, eager, Snapshot.of(state, generator, from_before()))

        failure = graph.capture(self._step, self._stream, self._pool)
        problem = f"capturing one failed ({failure})" if failure else ""
        if not self._in_any(bool(problem)):  # a replay would wait for every process's
            before.restore(state, generator)
            problem = self._replay_problem(graph, inputs, eager, allowed)
        if self._in_any(bool(problem)):
            self.why_eager = problem or "one failed in another process"
            note(f"Going on without CUDA graphs, with the same results: {self.why_eager}.")
            self._graphs.clear()
            if failure:
                graph.abandon(self._pool)
        eager.restore(state, generator)
        return outputs

    def _replay_problem(
        self, graph: Graph, inputs: Sequence[Tensor], eager: Snapshot, allowed: Mapping[str, float]
    ) -> str:
        generator = devices.generator_of(self._device)
        try:
            found = Snapshot.of(self._state, generator, graph.replay(inputs))
        except RuntimeError as error:
            return f"replaying one failed ({first_line(error)})"
        names = mismatches(found, eager, allowed)
        return f"a replay differed from the eager step in {', '.join(names[:3])}" if names else ""
