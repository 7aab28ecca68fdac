"""For a Ray that was started with --num-gpus on a machine without any: a worker's torch device becomes the CPU.

Nothing else is replaced, so the plan, Ray's scheduling and Ray Train's set-up are those of a GPU cluster.
"""

import os

import ray
import torch

from pipeline.runtime import devices


def _claim(index):
    (own,) = ray.get_gpu_ids()
    assert os.environ["CUDA_VISIBLE_DEVICES"].split(",")[index] == str(own), "the worker took another's GPU"
    return torch.device("cpu")


devices.claim_gpu = _claim
torch.cuda.get_device_name = lambda device: "a logical GPU"
torch.cuda.is_initialized = lambda: True
