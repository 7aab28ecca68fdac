"""Our step over tensors in memory, and nothing else: python [-m torch.distributed.run …] -m benchmarks.train.bare"""

import os
import sys
import time

import numpy as np
import torch
import torch.distributed as dist

from pipeline.diffusion.sde import EDM
from pipeline.networks.architectures.presets import PRESETS
from pipeline.networks.prior import PriorConfig
from pipeline.training.batch import Batch
from pipeline.training.learner import Hyperparameters, Learner

WARM_UP = 20


def images_a_second(steps, preset="tiny", batch_size=64, device="cpu", precision=torch.float32, compiled=False):
    workers, rank = (dist.get_world_size(), dist.get_rank()) if dist.is_initialized() else (1, 0)
    card = PriorConfig(network=PRESETS[preset], sde=EDM(), prediction="edm", channels=3, size=(32, 32))
    hyperparameters = Hyperparameters(card, "edm", steps, batch_size, 1e-3, 0)
    learner = Learner(hyperparameters, torch.device(device), precision, workers, compiled)
    images = np.random.default_rng(rank).integers(256, size=(16, batch_size // workers, 3, 32, 32), dtype=np.uint8)
    times = []
    for step in range(1, steps + 1):
        loss = learner.step(Batch(step, rank, images[step % 16], np.zeros(images.shape[1], int)))
        if step in (WARM_UP, steps):
            loss.item()
            times.append(time.perf_counter())
    return (steps - WARM_UP) * batch_size / (times[1] - times[0])


if __name__ == "__main__":
    # Only here, since it imports Ray, which `make gpu-check` does without.
    from pipeline.runtime.devices import reuse_freed_memory

    reuse_freed_memory()
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
    torch.set_num_threads(len(os.sched_getaffinity(0)) // int(os.environ.get("WORLD_SIZE", 1)))
    speed = images_a_second(int(sys.argv[1]))
    if os.environ.get("RANK", "0") == "0":
        print(speed)
