"""From the marks in a scan to its mask, and to what is said of it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.inverse.estimators.base import Damage, Estimate, Finding
from pipeline.inverse.estimators.dust.infrared import infrared_marks
from pipeline.inverse.estimators.dust.marks import Mark
from pipeline.inverse.estimators.dust.visible import visible_marks

_SMALLEST_SIDE = 32
_WIDEST, _WIDEST_SHARE = 14, 0.015
"""A fill is convincing up to this many pixels across, or this share of the longer side if that is more."""
_RISKY_SHARE = 0.03
_LINE = 0.03
"""A mark this long, as a share of the longer side, may be a mast or a wire. Only infrared can tell for sure."""


def find_dust(y: Tensor, damage: Damage) -> Estimate | None:
    """The estimator of dust. It adds a mask (H, W), true where a pixel is observed, unless one is stated.

    It goes by the infrared channel where that is usable, and otherwise by the picture.
    """
    size = tuple(y.shape[1:])
    if "mask" in damage.tensors or min(size) < _SMALLEST_SIDE:
        return None
    seen = None if damage.infrared is None else infrared_marks(y, damage.infrared, damage.white)
    if seen is not None:
        return _masked(damage, size, seen, 1.0, "infrared")
    marks, confidence, doubt, passed_over = visible_marks(y, damage.white, damage.device)
    if damage.repairs_unsure:
        risk = "some of the marks could be a part of the picture" if doubt or passed_over else None
        return _masked(damage, size, [*marks, *passed_over], confidence, "picture", risk)
    if doubt:
        return Estimate(damage.noting("dust", _left(marks, "that may be dust", doubt)), confidence)
    if passed_over:
        doubt = "they could as well be highlights or lines of the picture"
        damage = damage.noting("marks", _left(passed_over, "that may be scratches or blots", doubt))
        if not marks:
            return Estimate(damage, confidence)
    return _masked(damage, size, marks, confidence, "picture")


def _left(marks: Sequence[Mark], what: str, reason: str) -> Finding:
    count = _count(marks)
    return Finding(f"{count:,} {'mark' if count == 1 else 'marks'} {what}", {"count": count}, left=reason)


def _masked(
    damage: Damage, size: tuple[int, ...], marks: list[Mark], confidence: float, source: str, risk: str | None = None
) -> Estimate | None:
    if not marks:
        return None
    widest = max(_WIDEST, _WIDEST_SHARE * max(size))
    if wide := [mark for mark in marks if mark.width * mark.factor > widest]:
        count = _count(wide)
        words = "1 tear or blot" if count == 1 else f"{count:,} tears or blots"
        left = "a fill so wide would be invented, not restored"
        damage = damage.noting("tears", Finding(words, {"count": count}, left=left))
    if narrow := [mark for mark in marks if mark.width * mark.factor <= widest]:
        observed = np.ones(size, bool)
        for mark in narrow:
            observed[mark.at_full_size(size)] = False
        count, share = _count(narrow), 1 - np.count_nonzero(observed) / observed.size
        what = "1 speck, hair or scratch" if count == 1 else f"{count:,} specks, hairs and scratches"
        where = f"{100 * share:.2g}%" if share >= 1e-4 else "less than 0.01%"
        risk = f"{where} of the picture was filled in" if share > _RISKY_SHARE else risk
        if not risk and source == "picture" and any(mark.length * mark.factor > _LINE * max(size) for mark in narrow):
            risk = "a line that was taken for a hair or a scratch could be a mast or a wire"
        measures = {"count": count, "share": float(share), "seen_in": source}
        damage = damage.noting("dust", Finding(f"{what}, on {where} of the picture", measures, risk=risk))
        damage = replace(damage, tensors={**damage.tensors, "mask": torch.from_numpy(observed)})
    return Estimate(damage, confidence)


def _count(marks: Sequence[Mark]) -> int:
    return max(1, sum(mark.counts for mark in marks))
