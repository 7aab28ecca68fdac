import torch
from torch import nn

from pipeline.inference.engine.batching import Draw, EncodedImage
from pipeline.inference.engine.memory_budget import MemoryBudget
from pipeline.networks.prior import Prior
from tests.support import small_prior

CPU = torch.device("cpu")


class Wide(nn.Module):
    """Keeps 100 floats for each pixel, twice over, and its input."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Conv2d(3, 100, 9, padding=4), nn.Conv2d(100, 3, 1)

    def forward(self, noisy, sigma, label=None):
        return self.down(self.up(noisy).sin())


def test_a_batch_is_what_half_the_free_memory_holds():
    room = MemoryBudget(Prior(small_prior().card, Wide()), CPU, free_bytes=int(2 * 10.5 * 256 * 4 * 203))
    assert room.rows([Draw(0, 256)] * 64) == room.rows([EncodedImage("a", bytes(10**6), "")] * 64) == 10
    assert (room.rows([Draw(0, 256)] * 3), room.rows([Draw(0, 10**6)] * 3)) == (3, 1)
    room.ran_out([Draw(0, 256)] * 10)
    assert (room.rows([Draw(0, 256)] * 64), room.rows([Draw(0, 128)] * 64)) == (5, 10)
