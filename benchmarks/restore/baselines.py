"""Tuned baselines.

Their images are cached batch by batch, so a run that was stopped goes on. CIFAR-10 may not be passed on, so only their
settings and scores are kept in the repository, in baselines.json. Delete an entry there to have it made again.
"""

import hashlib
import json
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import torch

from benchmarks.restore.scores import features, scores
from benchmarks.restore.tasks import for_peers, measure
from pipeline.evaluation.metrics import psnr

RECORD = Path(__file__).with_name("baselines.json")
BATCH = 8
STEP_SIZES, DPS_TUNING_IMAGES, CLEAR_LEAD_DB = (0.1, 0.2, 0.4), 2, 0.5
ZETAS, DIFFPIR_TUNING_IMAGES = (0.1, 0.5, 1.0), 4


class Baselines:
    def __init__(self, data: Path, folder: Path, model: str, peer_python: str, quick: bool, recorded_only: bool):
        self.data, self.folder, self.quick, self.recorded_only = data, folder, quick, recorded_only
        folder.mkdir(parents=True, exist_ok=True)
        script, pipe = Path(__file__).with_name("peers.py"), subprocess.PIPE
        self._process = cache(lambda python: subprocess.Popen([python, script, model], stdin=pipe, stdout=pipe))
        self._python = {"dps": sys.executable, "diffpir": peer_python, "deepinv_dps": peer_python}

    def run(self, method, problem, quick=False, **settings):
        """Images and seconds, made now."""
        process = self._process(self._python[method])
        path = self.folder / f"request-{process.pid}.pt"
        torch.save({"method": method, "measured": for_peers(problem), "quick": quick, **settings}, path)
        process.stdin.write(f"{path}\n".encode())
        process.stdin.flush()
        if not process.stdout.readline():
            sys.exit(f"{method} ended in {self._python[method]}. Its error is above.")
        answer = torch.load(path)
        path.unlink()
        return answer["x"], answer["seconds"]

    def _cached(self, method, problem, **settings):
        key = hashlib.sha256(problem.y.numpy().round(2).tobytes() + json.dumps([settings, self.quick]).encode())
        path = self.folder / f"{method}-{key.hexdigest()[:16]}.pt"
        if not path.exists():
            print(f"{method} on {len(problem.y)} rows of {problem.operator.kind}, with {settings}", file=sys.stderr)
            torch.save(self.run(method, problem, self.quick, **settings)[0], path.with_suffix(".part"))
            path.with_suffix(".part").rename(path)
        return torch.load(path)

    def tuned_dps(self, task):
        """The step size with the best PSNR on training images. While the largest leads clearly, a larger is tried."""
        _, truths, problem = measure(self.data, task, "train", DPS_TUNING_IMAGES)
        rows = list(range(len(truths)))

        def score(sizes):
            each = [size for size in sizes for _ in rows]
            tried = self._cached("dps", problem.rows(rows * len(sizes)), step_size=each).split(len(rows))
            return {size: mean_psnr(x, truths) for size, x in zip(sizes, tried, strict=True)}

        found = score(STEP_SIZES)
        while found[max(found)] > sorted(found.values())[-2] + CLEAR_LEAD_DB:
            found |= score([round(1.5 * max(found), 2)])
        return {"step_size": max(found, key=found.get)}

    def tuned_diffpir(self, task):
        """λ is doubled or halved, and ζ changed, for as long as the PSNR on training images rises."""
        _, truths, problem = measure(self.data, task, "train", DIFFPIR_TUNING_IMAGES)

        def score(point):
            return mean_psnr(self._cached("diffpir", problem, regularisation=point[0], zeta=point[1]), truths)

        best, before = (2.0, 1.0), None
        while best != before:
            before = best
            best = max([best, (best[0] * 2, best[1]), (best[0] / 2, best[1])], key=score)
            if best == before:
                best = max([best, *((best[0], zeta) for zeta in ZETAS)], key=score)
        return {"regularisation": best[0], "zeta": best[1]}

    def tested(self, method, task, count):
        """The tuned settings and each test image's scores, or None if they are not recorded and may not be made."""
        record, key = json.loads(RECORD.read_text()), f"{method}, {task}"
        if key not in record and not self.recorded_only:
            settings = self.tuned_dps(task) if method == "dps" else self.tuned_diffpir(task)
            _, truths, problem = measure(self.data, task, "test", count)
            batches = [problem.rows(rows.tolist()) for rows in torch.arange(count).split(BATCH)]
            images = torch.cat([self._cached(method, batch, **settings) for batch in batches])
            found = {
                name: np.round(each, 4).tolist() for name, each in scores(images, truths, features(truths)).items()
            }
            record[key] = {"settings": settings, "precision": "bf16" if self.quick else "fp32", "scores": found}
            lines = [f"{json.dumps(name)}: {json.dumps(entry)}" for name, entry in sorted(record.items())]
            RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
        return record.get(key)


def mean_psnr(images, truths):
    return sum(psnr(x, truth) for x, truth in zip(images.numpy(), truths.numpy(), strict=True)) / len(truths)
