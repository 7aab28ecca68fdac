"""The job's images a second against a bare loop's."""

import subprocess
import sys
from statistics import mean

from benchmarks.train.bare import WARM_UP
from benchmarks.train.common import history, train

STEPS = 300


def against_bare(data, workers):
    """The bare loop runs before the job and after it. The job's time includes validation and logging."""
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={workers}", "--master-addr=127.0.0.1"]
    command = [sys.executable, *(torchrun if workers > 1 else []), "-m", "benchmarks.train.bare", str(STEPS // 3)]
    bare = [float(subprocess.check_output(command, stderr=subprocess.DEVNULL))]
    summary = train(data, steps=STEPS, workers=workers, seed=workers, device="cpu", precision="fp32")
    bare.append(float(subprocess.check_output(command, stderr=subprocess.DEVNULL)))
    steps, seconds, _ = history(summary, "loss")
    first = (steps >= WARM_UP).argmax()
    # Without the last report, which waits for the end of the run.
    ours = 64 * (steps[-2] - steps[first]) / (seconds[-2] - seconds[first])
    print(f"{workers} worker(s): {ours:.1f} images a second against {mean(bare):.1f}, which is {ours / mean(bare):.2f}")
