"""Grain for filled pixels, so that a fill does not show as a smooth patch."""

import numpy as np
from scipy.ndimage import uniform_filter
from torch import Tensor

_CELL, _MARGINS = 32, (16, 32, 64, 128)
"""A cell takes grain from within the first of these margins that is at least half observed."""
_COARSEST = 7
"""Grain is what a mean over this many pixels removes."""
_CALM, _HEADROOM = 0.35, 1.5
"""Detail with more power than this multiple of this quantile nearby is the picture's own, and is damped to that."""
_OFFSETS = 12


def add_grain_to_fills(restored: Tensor, observed: Tensor, white: int | None = None, seed: int = 0) -> None:
    """In place, on a CPU picture (C, H, W) in its own depth. Pixels where `observed` (H, W) is true stay as they are.

    The grain is copied from observed pixels nearby, as a retoucher's healing brush does, so it has their strength,
    coarseness and colour. A fill gets only what it lacks, and so next to none in a denoised picture.
    """
    pixels, known = restored.numpy(), observed.numpy()
    whole_numbers = not restored.is_floating_point()
    top_level = (white or np.iinfo(pixels.dtype).max) if whole_numbers else 1
    for top in range(0, known.shape[0], _CELL):
        holes = np.flatnonzero(~known[top : top + _CELL].all(axis=0))
        for left in np.unique(holes // _CELL * _CELL):
            for margin in _MARGINS:
                rows, columns = (slice(max(0, start - margin), start + _CELL + margin) for start in (top, left))
                if known[rows, columns].mean() >= 0.5:
                    break
            down, across = np.nonzero(~known[top : top + _CELL, left : left + _CELL])
            down, across = down + top - rows.start, across + left - columns.start
            around, random = pixels[:, rows, columns], np.random.default_rng([seed, top, left])
            offsets = random.integers(-margin, margin + 1, (_OFFSETS, 2))
            grain = _lacking(around.astype(np.float32), known[rows, columns], down, across, offsets)
            fills = around[:, down, across]
            grainy = (fills + grain).clip(np.minimum(fills, 0), np.maximum(fills, top_level))
            around[:, down, across] = grainy.round() if whole_numbers else grainy


def _lacking(x: np.ndarray, known: np.ndarray, down: np.ndarray, across: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The grain (C, N) for these pixels of x. Each takes it at the first of the offsets that leads to a known pixel."""
    grain = np.zeros((len(x), len(down)), np.float32)
    if not known.any():
        return grain
    weight = uniform_filter(known.astype(np.float32), _COARSEST).clip(1e-3)
    detail = (x - uniform_filter(x * known, (1, _COARSEST, _COARSEST)) / weight) * known
    power = (uniform_filter(np.square(detail).mean(axis=0), _COARSEST) / weight).clip(1e-12)
    calm = _HEADROOM * np.quantile(power[known], _CALM)
    detail *= np.sqrt(np.minimum(1, calm / power))
    rows, columns = down + offsets[:, :1], across + offsets[:, 1:]
    inside = (rows >= 0) & (rows < known.shape[0]) & (columns >= 0) & (columns < known.shape[1])
    usable = inside & known[rows * inside, columns * inside]
    (served,) = np.nonzero(usable.any(axis=0))
    first = usable.argmax(axis=0)[served]
    grain[:, served] = detail[:, rows[first, served], columns[first, served]]
    # The median of a squared normal variable is 0.455 of its mean, and an edge through the fill does not move it.
    own = np.median(np.square((x - uniform_filter(x, (1, _COARSEST, _COARSEST)))[:, down, across])) / 0.455
    return grain * np.sqrt(max(0, 1 - _HEADROOM * own / calm))
