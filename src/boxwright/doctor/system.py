"""The versions and the devices."""

import os
import platform
from importlib.metadata import PackageNotFoundError, version

import torch

from boxwright.console import usable_cores
from boxwright.doctor.outcome import Outcome
from boxwright.engine import devices
from boxwright.engine.graphs.replay import why_no_graphs
from boxwright.errors import switch
from boxwright.ops import probe

_PACKAGES = (
    *("torch", "triton", "numba", "numpy", "scipy", "timm"),
    *("onnxruntime", "onnxruntime-gpu", "tensorrt"),
)
_VARIABLES = "BOXWRIGHT_GRAPHS", "BOXWRIGHT_TRITON", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"


def versions() -> dict[str, str]:
    for name in _VARIABLES[:2]:
        switch(name)
    toolkit = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
    packages = [f"{name} {found}" for name in _PACKAGES if (found := _version(name))]
    settings = [f"{name}={os.environ[name]}" for name in _VARIABLES if name in os.environ]
    cpu = torch.cpu.get_capabilities().get("cpu_name") or platform.machine()
    threads = f"{usable_cores()} cores, {torch.get_num_threads()} threads"
    return {
        "Boxwright": _version("boxwright") or "not installed",
        "Python": f"{platform.python_version()} on {platform.platform()}",
        "Packages": ", ".join(packages),
        "PyTorch's build": toolkit if torch.version.hip or torch.version.cuda else "CPU only",
        "Environment": " ".join(settings) or "nothing set",
        "CPU": f"{cpu}, {torch.backends.cpu.get_cpu_capability()}, {threads}",
    }


def gpu(named: str | None) -> Outcome:
    """A machine may lack a GPU, but one that is there or is asked for must work."""
    device = devices.named_device(named or "cuda")
    if device.type == "cpu":
        return Outcome("not asked for")
    if problem := devices.gpu_problem(device.index):
        return Outcome(problem, failed=bool(named) or problem != devices.NO_GPU)
    card = torch.cuda.get_device_properties(device)
    return Outcome(
        f"{card.name}, capability {card.major}.{card.minor}, {card.total_memory / 2**30:.1f} GiB; "
        f"{torch.cuda.device_count()} in all"
    )


def runtime(device: torch.device) -> Outcome:
    eager = why_no_graphs(device) if devices.is_gpu(device) else "no GPU is in use"
    graphs = f"no CUDA graphs, since {eager}" if eager else "with CUDA graphs"
    return Outcome(f"{devices.describe(device, 'auto', chosen=True)}; {graphs}")


def kernels(device: torch.device) -> Outcome:
    """A Triton that is installed and does not work is a failure, though Numba takes its place."""
    if device.type == "cpu":
        return Outcome("Numba")
    if not (problem := probe.triton_problem(device)):
        return Outcome("Triton")
    expected = problem in (probe.NOT_INSTALLED, probe.SWITCHED_OFF, probe.TOO_OLD)
    return Outcome(f"Numba on the host, since {problem}", failed=not expected)


def _version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return ""
