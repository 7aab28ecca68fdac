"""Compiling a network: with CUDA graphs on a GPU, and elsewhere only as far as tracing it."""

import pytest
import torch
from torch import nn

from pipeline.networks.acceleration.compilation import MOST_COMPILED_SHAPES, Compiled, CompiledWhenBusy

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
COMPILE = torch.compile


class Telling(nn.Module):
    """Adds 1 if it is compiled."""

    def forward(self, noisy, sigma, label=None):
        return noisy.sin() + torch.compiler.is_compiling()


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def compile_with(monkeypatch, backend):
    monkeypatch.setattr(
        torch, "compile", lambda function, mode=None, **more: COMPILE(function, backend=backend, **more)
    )


def test_only_a_few_shapes_are_compiled_and_only_after_they_have_taken_long(monkeypatch):
    if DEVICE == "cpu":  # Building would need a C++ compiler and a minute.
        compile_with(monkeypatch, "eager")
    now = [0.0]
    monkeypatch.setattr("pipeline.networks.acceleration.compilation.monotonic", lambda: now[0])
    network = CompiledWhenBusy(Telling(), seconds=10)

    def compiled(length):
        x = torch.zeros(length, device=DEVICE, requires_grad=True)
        value = network(x, x.new_ones(1))
        now[0] += 6
        assert torch.autograd.grad(value.sum(), x)[0].all()
        return bool(value[0])

    assert [compiled(2), compiled(2), compiled(3), compiled(2), compiled(3)] == [False, False, False, True, False]
    last = [[compiled(length) for _ in range(3)][-1] for length in range(2, 8)]
    assert last == [True] * MOST_COMPILED_SHAPES + [False] * 2


def test_tiles_of_one_shape_from_images_of_many_widths_are_compiled_once(monkeypatch):
    graphs = []
    compile_with(monkeypatch, lambda graph, inputs: graphs.append(graph) or graph)
    network = Compiled(Telling())
    for width in range(8, 12):
        assert network(torch.zeros(1, 3, 8, width, device=DEVICE)[..., :8], torch.ones(1, device=DEVICE)).all()
    assert len(graphs) == 1


def test_a_compiler_that_fails_is_named_once_and_the_network_runs_without_it(monkeypatch):
    def missing(graph, inputs):
        raise RuntimeError("Failed to find C compiler.\nPlease specify via CC environment variable.")

    compile_with(monkeypatch, missing)
    notices = []
    network = Compiled(Telling(), notices.append)
    for _ in range(2):
        assert not network(torch.zeros(2, device=DEVICE), torch.ones(1, device=DEVICE)).any()
    (notice,) = notices
    assert "runs uncompiled" in notice
    assert "Please specify via CC" in notice
