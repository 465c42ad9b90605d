import atexit
import gc
import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

# Every kernel checks its bounds, here and in the commands that tests start. Numba reads these when
# it is first imported, and its cache does not tell checked code from the rest.
os.environ["NUMBA_BOUNDSCHECK"] = "1"
os.environ["NUMBA_CACHE_DIR"] = str(Path(__file__).parents[1] / ".pytest_cache/numba")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"  # the workers already fill the cores

import numpy as np
import pytest
import torch
from support import TINY, Tables

from boxwright import omissions
from boxwright.cli import main
from boxwright.cli.allocator import keep_freed_memory
from boxwright.detectors.recipes import load_recipe
from boxwright.detectors.trainer import train
from boxwright.layouts.kitti.simulated import simulate_kitti
from boxwright.layouts.nuscenes.simulated import simulate_nuscenes
from boxwright.ops import dispatch

ROOT = Path(__file__).parents[1]

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported


def pytest_collection_modifyitems(items):
    # The commands' own tuning, which suits a long test process as well.
    keep_freed_memory()
    gc.freeze()
    atexit.register(gc.unfreeze)  # Triton complains of objects that are left alive
    gc.set_threshold(20_000, 20, 1000)
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="no CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def interpreter_repairs():
    """Triton 3.6's interpreter cannot take a loop's bound from a kernel under NumPy 2.4. Any
    version's spreads a comparison of scalars in their type, which 3.9 then refuses as a mask.
    """
    if importlib.util.find_spec("triton"):
        from triton.runtime import interpreter

        patch_tensor = interpreter._patch_lang_tensor

        def with_index(tensor, scope):
            patch_tensor(tensor, scope)
            scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

        splat = interpreter.InterpreterBuilder.create_splat

        def keeping_booleans(builder, kind, scalar):
            if scalar.data.dtype == bool:
                scalar = interpreter.TensorHandle(scalar.data, interpreter.tl.int1)
            return splat(builder, kind, scalar)

        interpreter._patch_lang_tensor = with_index
        interpreter.InterpreterBuilder.create_splat = keeping_booleans


@pytest.fixture(
    params=["numba", "host", "interpreter", pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    """Each way that a kernel can run. Triton's interpreter stands in where there is no GPU, and
    copies stand in for the trip to the host from a GPU that has no Triton.
    """
    if request.param == "host":
        monkeypatch.setattr(torch.Tensor, "cpu", torch.Tensor.clone)
    if request.param == "interpreter":
        if torch.cuda.is_available() or not importlib.util.find_spec("triton"):
            pytest.skip("the interpreter is used where there is Triton and no GPU")
        monkeypatch.setattr(dispatch, "uses_triton", dispatch.is_tensor)
    with np.errstate(all="ignore"):
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(autouse=True)
def nothing_said_yet():
    omissions._said.clear()


@pytest.fixture
def rng():
    torch.manual_seed(0)
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def vectors():
    folder = Path(os.environ.get("BOXWRIGHT_VECTORS", ROOT / "tests/vectors"))
    return lambda name: dict(np.load(folder / f"{name}.npz", allow_pickle=False))


@pytest.fixture(scope="session")
def real_data():
    def find(name):
        path = Path(os.environ.get("BOXWRIGHT_DATA", ROOT.parent / "shared/data")) / name
        if not path.exists():
            pytest.skip(f"{name} is not in the folder that BOXWRIGHT_DATA names")
        return path

    return find


@pytest.fixture(scope="session")
def streets(tmp_path_factory):
    """A small simulated dataset. Tests that change files use `copy`."""
    root = tmp_path_factory.mktemp("streets")
    simulate_kitti(root, train=6, val=3, seed=1)
    return root


@pytest.fixture
def copy(streets, tmp_path):
    return Path(shutil.copytree(streets, tmp_path / "data"))


@pytest.fixture(scope="session")
def model_file(streets, tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    train(load_recipe("centerpoint-kitti-small", TINY), streets, out, device="cpu")
    return out / "model.safetensors"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command, checks its exit status, and returns all that it printed."""

    def command(*words, status=0):
        monkeypatch.setattr(sys, "argv", ["boxwright", *map(str, words)])
        with pytest.raises(SystemExit) as end:
            main()
        printed = "".join(capsys.readouterr())
        assert end.value.code == status, printed
        return printed

    return command


@pytest.fixture(scope="session")
def drives(tmp_path_factory):
    """A small simulated nuScenes. Tests that change files use `tables`."""
    root = tmp_path_factory.mktemp("drives")
    simulate_nuscenes(root, train=4, val=12, seed=1, scene_frames=6, sweeps=3)
    return root


@pytest.fixture
def tables(drives, tmp_path):
    return Tables(Path(shutil.copytree(drives, tmp_path / "drives")))


@pytest.fixture(scope="session")
def devkit():
    """Runs a function of `devkit_judge.py` in the devkit's own environment."""
    if not (python := os.environ.get("NUSCENES_PYTHON")):
        pytest.skip("NUSCENES_PYTHON does not name a Python that has nuscenes-devkit")
    judge = [python, ROOT / "tests/devkit_judge.py"]
    return lambda *words: subprocess.run([*judge, *words], check=True)


@pytest.fixture
def own_layers(monkeypatch):
    """Within a workspace, Boxwright's convolutions run however small the work is."""
    for name, value in ("_LEAST_TILES", 0), ("_LEAST_WORK", 0), ("_HAS_SLOW_GRADIENTS", True):
        monkeypatch.setattr(f"boxwright.ops.conv2d.{name}", value)
