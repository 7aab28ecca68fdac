"""The engine: a DPS step against deepinv's, the Ray job against a bare loop, and a GPU against eager fp32."""

import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import mean, median

import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.restore.baselines import BATCH, mean_psnr
from benchmarks.restore.quality import restored
from benchmarks.restore.tasks import LINEAR, measure
from pipeline import load_prior
from pipeline.inverse.problem import Problem
from pipeline.inverse.solve import solve
from pipeline.inverse.solvers import DPS, Auto
from pipeline.networks.acceleration.compilation import CompiledWhenBusy
from pipeline.networks.acceleration.optimise import optimise_for_inference, quickest_type, set_up_cuda
from pipeline.runtime.devices import TYPES, reuse_freed_memory

CPU, TASK, ROUNDS, STEPS = torch.device("cpu"), "gaussian blur", 3, 4


def dps_step(data, model, baselines):
    """Rows for the table of targets. Rounds alternate, so that a busy moment does not fall on one side."""
    ids, truths, problem = measure(data, TASK, "test", BATCH)
    priors = {"fp32": optimise_for_inference(load_prior(model), CPU, torch.float32)}
    if quickest_type(priors["fp32"].parameter_count(), CPU) == torch.bfloat16:
        priors["bf16"] = optimise_for_inference(load_prior(model), CPU)
    speeds = {name: [] for name in priors}
    baselines.run("deepinv_dps", problem, steps=1)
    for _ in range(ROUNDS):
        theirs = baselines.run("deepinv_dps", problem, steps=STEPS)[1] / BATCH
        for name, prior in priors.items():
            # As many passes with a gradient, and a last one without, which counts against ours.
            speeds[name].append(theirs / restored(prior, DPS(steps=STEPS + 1, step_size=0.2), ids, problem)[1])
    ratio = median(speeds["fp32"])
    yield "a DPS step in fp32, against deepinv's", "no slower", f"{ratio:.2f}× as fast", ratio >= 1
    if "bf16" in priors:
        ratio = median(speeds["bf16"])
        exact, rounded = (mean_psnr(restored(each, DPS(steps=20), ids, problem)[0], truths) for each in priors.values())
        met = ratio >= 1.5 and abs(rounded - exact) <= 0.05
        yield "the same in bf16", "1.5×, within 0.05 dB", f"{ratio:.2f}×, {rounded - exact:+.3f} dB", met


def like_for_like(data, model, prior):
    """The solvers on one and the same network, and apart from that, what our kernels gain over the stock ones."""
    stock, totals = load_prior(model), Counter()
    for task in LINEAR:
        ids, _, problem = measure(data, task, "test", BATCH)
        totals["auto"] += restored(prior, Auto(), ids, problem)[1]
        # The difference of two runs is whole steps, without the last pass that has no gradient.
        for name, network in {"ours": prior, "stock": stock}.items():
            short, long = (restored(network, DPS(steps=steps, step_size=0.2), ids, problem)[1] for steps in (2, 8))
            totals[name] += 1000 * (long - short) / 6
    ratio, kernels = totals["ours"] / totals["auto"], totals["stock"] / totals["ours"]
    yield "time, against DPS-1000 on the same kernels", "none", f"{ratio:.0f}×", None
    yield "a DPS step on our kernels, against the stock ones", "no slower", f"{kernels:.2f}× as fast", kernels >= 1


def _bare_loop_on_one_core(data, model, precision, rows):
    torch.set_num_threads(1)
    reuse_freed_memory()
    prior, (ids, _, problem) = (
        optimise_for_inference(load_prior(model), CPU, TYPES.get(precision)),
        measure(data, TASK, "test", rows),
    )
    restored(prior, Auto(steps=1), ids[:BATCH], problem)
    return restored(prior, Auto(), ids, problem)[1]


def ray_job(data, model, precision, prior, few=16, many=80):
    """The difference between a short job and a long one leaves out the start-up.

    The bare loop is the faster of one process on all cores, and one process on each. It runs before and after each
    round, since a machine's speed drifts.
    """
    ids, _, problem = measure(data, TASK, "test", many)
    columns = {
        "id": ids,
        "y": problem.y.flatten(1).tolist(),
        "y_shape": [problem.x_shape] * many,
        "operator": [problem.operator.model_dump_json(exclude_none=True)] * many,
        "noise": [problem.noise.model_dump_json()] * many,
    }
    settings = [f"model={model}", f"batch_size={BATCH}", "device=cpu", f"precision={precision}"]
    cores = torch.get_num_threads()

    def job_seconds(rows):
        with tempfile.TemporaryDirectory() as folder:
            pq.write_table(pa.table(columns)[:rows], f"{folder}/in.parquet")
            job = [sys.executable, Path(__file__).parents[2] / "jobs/restore.py", "input=in.parquet", "output=out"]
            subprocess.run([*job, *settings], cwd=folder, check=True, stdout=sys.stderr)
            return json.loads(Path(folder, "out/summary.json").read_text())["seconds"]

    def bare_seconds():
        with multiprocessing.get_context("spawn").Pool(cores) as pool:
            apart = pool.starmap(_bare_loop_on_one_core, [(data, model, precision, BATCH)] * cores, chunksize=1)
        return mean(apart) / cores, restored(prior, Auto(), ids[:BATCH], problem)[1]

    ratios, before = [], bare_seconds()
    for _ in range(ROUNDS):
        each, after = (job_seconds(many) - job_seconds(few)) / (many - few), bare_seconds()
        ratios.append(min(map(mean, zip(before, after, strict=True))) / each)
        before = after
    found = f"{median(ratios):.2f}; rounds from {min(ratios):.2f} to {max(ratios):.2f}"
    yield "the Ray job, against a bare loop", "0.9 of its throughput", found, median(ratios) >= 0.9


def gpu(data, model, rows=256):
    if not torch.cuda.is_available():
        yield "a GPU, against eager fp32", "3×, within 0.05 dB", "there is no GPU", None
        return
    device = torch.device("cuda")
    set_up_cuda()
    ids, truths, posed = measure(data, TASK, "test", rows)
    problem = Problem(posed.y.to(device), posed.operator, posed.noise, {}, posed.x_shape)
    tuned = optimise_for_inference(load_prior(model), device)
    tuned.network = CompiledWhenBusy(tuned.network.network, seconds=0)
    found = []
    for prior in (load_prior(model).to(device), tuned):
        for _ in range(ROUNDS):  # The last is timed. Those before compile and record the graphs.
            began = time.perf_counter()
            x = solve(prior, problem, Auto(), seed=0, ids=ids).x.cpu()
        found.append((time.perf_counter() - began, mean_psnr(x, truths)))
    ratio, change = found[0][0] / found[1][0], found[1][1] - found[0][1]
    met = ratio >= 3 and abs(change) <= 0.05
    yield "a GPU, against eager fp32", "3×, within 0.05 dB", f"{ratio:.2f}×, {change:+.3f} dB", met
