"""Run the CUDA tests and the GPU benchmarks, and print one table: python -m benchmarks.gpu, or make gpu-check.

The core needs torch, NumPy, SciPy, pydantic, safetensors, Pillow, scikit-image, pyarrow, psutil, pytest and
hypothesis. It needs no Ray, MLflow, network or data. Without a GPU, its tests run on the simulated device.
Each part has a time limit, so the whole ends within 8 minutes. The exit code is 1 if a part fails or runs out of time.
"""

import argparse
import json
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil
import torch

ROOT = Path(__file__).parents[2]
SECONDS, TEST_SECONDS = 465, 210
CORE_TESTS = {
    "CUDA's rules, training, compilation": ["gpu/test_rules.py", "gpu/test_training.py", "gpu/test_compilation.py"],
    "operators, solvers, samplers, networks": ["gpu/test_inference.py"],
}
TASK_TESTS = {"the workers' tasks": ["gpu/test_tasks.py"]}
JOB_TESTS = {"whole jobs on Ray": ["end_to_end/test_gpu.py"]}
BENCHMARKS = {"training": "2.5× eager fp32", "restoration": "3× eager fp32, within 0.05 dB"}


class Row(NamedTuple):
    part: str
    result: str
    found: str
    seconds: str = ""


def run(arguments, seconds, threads=None):
    """Python's exit code, or None if it ran out of time, and what it printed."""
    with tempfile.TemporaryFile("w+") as log:
        environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
        process = psutil.Popen([sys.executable, *arguments], cwd=ROOT, env=environment, stdout=log, stderr=log)
        try:
            code = process.wait(max(1, seconds))
        except psutil.TimeoutExpired:
            code = None
            for each in [*process.children(recursive=True), process]:
                with suppress(psutil.NoSuchProcess):
                    each.kill()
        log.seek(0)
        return code, log.read()


def outcome(part, began, code, printed, found, met=True):
    if code != 0:
        print(f"== {part} ==\n{printed[-6000:]}", file=sys.stderr)
    result = "TOO SLOW" if code is None else "FAILED" if code else "ok" if met else "missed"
    return Row(part, result, found, f"{time.monotonic() - began:.0f}")


def tests(name, files, seconds):
    began, found = time.monotonic(), ""
    with tempfile.TemporaryDirectory() as scratch:
        options = ["-q", "--tb=short", "-p", "no:cacheprovider", f"--junitxml={scratch}/report.xml"]
        code, printed = run(["-m", "pytest", *options, *(f"tests/{file}" for file in files)], seconds, threads=1)
        with suppress(FileNotFoundError):
            counts = ElementTree.parse(f"{scratch}/report.xml").find("testsuite").attrib
            failed, skipped = int(counts["failures"]) + int(counts["errors"]), int(counts["skipped"])
            found = f"{int(counts['tests']) - failed - skipped} passed, {failed} failed, {skipped} skipped"
    return outcome(f"tests: {name}", began, code, printed, found)


def benchmark(name, seconds):
    began = time.monotonic()
    code, printed = run(["-m", "benchmarks.gpu.speed", name], seconds)
    lines = [line for line in printed.splitlines() if line.startswith('["')]
    found, met = json.loads(lines[-1]) if code == 0 else ("", False)
    uncompiled = " It could not be compiled." if "runs uncompiled" in printed else ""
    return outcome(f"speed: {name}", began, code, printed, f"{found} (target: {BENCHMARKS[name]}){uncompiled}", met)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--core", action="store_true", help="leave out what needs Ray and MLflow")
    deadline, real = time.monotonic() + SECONDS, torch.cuda.is_available()
    has_ray = not parser.parse_args().core and all(map(find_spec, ("ray", "mlflow")))
    chosen = CORE_TESTS | (TASK_TESTS if has_ray else {}) | (JOB_TESTS if has_ray and real else {})
    device = torch.cuda.get_device_name() if real else "the simulated device, since torch finds no GPU"
    print(f"torch {torch.__version__} and Python {sys.version.split()[0]}, on {device}.", flush=True)
    # The tests share the GPU. Each benchmark then has it alone, for its share of the time that is left.
    with ThreadPoolExecutor(len(chosen)) as threads:
        rows = list(threads.map(partial(tests, seconds=TEST_SECONDS if real else SECONDS), chosen, chosen.values()))
    why = "it needs a GPU" if has_ray else "it needs Ray and MLflow"
    rows += [Row(f"tests: {name}", "not run", why) for name in TASK_TESTS | JOB_TESTS if name not in chosen]
    for done, name in enumerate(BENCHMARKS):
        share = (deadline - time.monotonic()) / (len(BENCHMARKS) - done)
        rows.append(benchmark(name, share) if real else Row(f"speed: {name}", "not run", "it needs a GPU"))
    rows.insert(0, Row("Part", "Result", "Found", "Seconds"))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    sys.exit(any(row.result in ("FAILED", "TOO SLOW") for row in rows))


if __name__ == "__main__":
    main()
