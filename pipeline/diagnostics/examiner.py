"""The checks that run on a node, in an actor that holds one of its GPUs or none."""

import os
import platform
import shutil
import socket
import subprocess
from collections.abc import Sequence
from datetime import timedelta
from importlib.metadata import version

import numpy as np
import ray
import torch
import torch.distributed as dist

from pipeline.data.storage.location import Location
from pipeline.diagnostics.checks import Check
from pipeline.diagnostics.trial import STEPS, TOLERANCES, restored_images, training_losses
from pipeline.errors import Refused
from pipeline.networks.acceleration.optimise import quickest_cuda_type
from pipeline.runtime import devices
from pipeline.runtime.cluster.requirements import SHARED_STORAGE
from pipeline.runtime.cluster.supervisor import whole_message
from pipeline.runtime.plugins import import_plugins
from pipeline.version import __version__

LIBRARIES = ("torch", "ray", "numpy", "pyarrow", "pydantic")
LEAST_DRIVERS = {12: 525, 13: 580}
"""NVIDIA's oldest Linux driver for each major version of CUDA."""
ALL_REDUCED_VALUES = 2**20
_WRONG_NUMBERS = "Take this node out of the cluster, or set precision=fp32 if only the 16-bit check failed."


def installed_versions() -> dict[str, str]:
    """Without torch's build, since a head may have the CPU's and a worker CUDA's."""
    own = {"scorepipe": __version__, "Python": platform.python_version().rpartition(".")[0]}
    return own | {name: version(name).partition("+")[0] for name in LIBRARIES}


def check_driver(installed: str | None, cuda: str | None) -> Check:
    """`installed` is the version of NVIDIA's driver, and `cuda` the version that torch was built for."""
    if cuda is None:
        return Check("driver", "This torch was built without CUDA.", "Install torch's CUDA build, or set device=cpu.")
    least = LEAST_DRIVERS.get(int(cuda.partition(".")[0]), 0)
    if installed is None:
        remedy = "Install NVIDIA's driver, and give the container its GPUs. On GKE, put /usr/local/nvidia/lib64 in "
        return Check("driver", "nvidia-smi finds no driver.", remedy + "LD_LIBRARY_PATH.")
    found = f"{installed}, and torch's CUDA {cuda} needs {least} or later."
    remedy = f"Upgrade the driver to {least}, or install a torch that was built for an older CUDA."
    return Check("driver", found, remedy if int(installed.partition(".")[0]) < least else None)


def _driver_version() -> str | None:
    try:
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.split()[0]
    except (OSError, subprocess.SubprocessError, IndexError):
        return None


class Examiner:
    def __init__(self) -> None:
        self._device = torch.device("cpu")

    def ready(self) -> Check:
        return Check("Ray", "A worker starts.")

    def plugins(self, modules: Sequence[str]) -> Check:
        try:
            import_plugins(modules)
        except Refused as error:
            return Check("plugins", str(error), "Ship them with --working-dir, or install them on every node.")
        return Check("plugins", ", ".join(modules))

    def versions(self, drivers: dict[str, str]) -> Check:
        own = installed_versions()
        if unlike := [
            f"{name} is {own[name]}, and {drivers[name]} for the job." for name in own if own[name] != drivers[name]
        ]:
            return Check(
                "versions", " ".join(unlike), "Run every node from one image, or install with constraints.txt."
            )
        return Check("versions", ", ".join(f"{name} {number}" for name, number in own.items()))

    def storage(self, place: Location, marker: Location, answer: Location) -> Check:
        """It must see the driver's `marker`, and writes `answer` for the driver to see."""
        if not marker.exists():
            return Check("storage", f"It does not see what the job wrote to {place}.", SHARED_STORAGE)
        try:
            answer.write(b"")
        except OSError as error:
            remedy = "Give the user that runs Ray the right to write there, or give this node the store's credentials."
            return Check("storage", f"It cannot write to {place}: {error}", remedy)
        return Check("storage", f"{place} is shared and writable.")

    def gpu(self) -> Check:
        try:
            self._device = devices.claim_gpu(0)
        except (AssertionError, RuntimeError) as error:
            remedy = "See the check of the driver. Torch's default build also needs a GPU of 2018 (Turing) or later. "
            found = f"Ray counts a GPU, but torch cannot use CUDA. {whole_message(error)}"
            return Check("GPU", found, remedy + "To work without GPUs, set device=cpu.")
        return Check("GPU", torch.cuda.get_device_name(self._device))

    def driver(self) -> Check:
        # A GPU that works proves its driver, whatever nvidia-smi says: containers may lack that, or bring a newer CUDA.
        installed, works = _driver_version(), torch.cuda.is_initialized()
        if works:
            return Check("driver", f"{installed or 'One'} runs torch's CUDA {torch.version.cuda}.")
        return check_driver(installed, torch.version.cuda)

    def compiler(self) -> Check:
        program = shutil.which(os.environ.get("CC", "gcc")) or shutil.which("clang")
        if self._device.type != "cuda":
            return Check("compiler", f"{program or 'None'}. On a CPU, only compile=true needs one.")
        try:
            torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.zeros(8, device=self._device)).sum().item()
        except Exception as error:
            remedy = "Install gcc and Python's headers, with which Triton builds its launchers, or set CC."
            return Check("compiler", whole_message(error), remedy)
        return Check("compiler", f"Triton builds a kernel with {program}.")

    def _precisions(self) -> list[torch.dtype]:
        return [torch.float32, *([quickest_cuda_type()] if self._device.type == "cuda" else [])]

    def training(self, expected: np.ndarray) -> Check:
        errors = {each: np.abs(training_losses(self._device, each) / expected - 1).max() for each in self._precisions()}
        found = " and ".join(f"{error:.2%} in {_name(each)}" for each, error in errors.items())
        right = all(error <= TOLERANCES[each].loss for each, error in errors.items())
        return Check("training", f"{STEPS} losses differ from a CPU's by {found}.", None if right else _WRONG_NUMBERS)

    def restoration(self, expected: np.ndarray) -> Check:
        images = {each: restored_images(self._device, each) for each in self._precisions()}
        errors = {each: np.sqrt(np.mean(np.square(x - expected))) for each, x in images.items()}
        found = " and ".join(f"{255 * error:.2f} in {_name(each)}" for each, error in errors.items())
        right = all(error <= TOLERANCES[each].pixels for each, error in errors.items())
        return Check(
            "restoration", f"Of 255 levels, it differs from a CPU's by {found}.", None if right else _WRONG_NUMBERS
        )

    def meeting_point(self) -> str:
        """Where the others find the first rank, as in Ray Train: this node's address, and a free port."""
        host = ray.util.get_node_ip_address()
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
            probe.bind(("", 0))
            return f"tcp://{f'[{host}]' if ':' in host else host}:{probe.getsockname()[1]}"

    def all_reduce(self, meeting_point: str, rank: int, ranks: int, seconds: float) -> Check:
        backend = dist.get_default_backend_for_device(self._device)
        dist.init_process_group(backend, meeting_point, timedelta(seconds=seconds), ranks, rank)
        values = torch.full((ALL_REDUCED_VALUES,), rank + 1.0, device=self._device)
        dist.all_reduce(values)
        right = bool((values == ranks * (ranks + 1) / 2).all())
        dist.destroy_process_group()
        found = f"The sum over {ranks} by {backend} is {'right' if right else 'wrong'}."
        return Check(
            "all-reduce", found, None if right else "Take this node out of the cluster, and test its hardware."
        )


def _name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")
