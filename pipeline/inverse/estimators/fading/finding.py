"""Deciding whether a picture's dyes have faded, and saying by how much."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from pipeline.inverse.estimators.base import Damage, Estimate, Finding
from pipeline.inverse.estimators.fading.curves import DYES, whole_curve
from pipeline.inverse.estimators.fading.features import describe
from pipeline.inverse.estimators.fading.network import FADED, shipped_network
from pipeline.inverse.estimators.fading.sample import sample

_THRESHOLDS = 0.6, 0.85
"""The probabilities above which fading is reported, and repaired."""
_FLAT, _THRESHOLDS_IF_FLAT = 0.6, (0.5, 0.8)
"""Few sound photographs span less of the scale than this in every channel, so less proof is asked of those."""
_TONED, _CERTAIN = 0.08, 0.98
"""Below this colourfulness a picture is repaired only at this probability, and below half of it never."""
_CAST = "a colour cast that may come from faded dyes"
_POINTS = 9
_FAINTEST = 16 / 255
"""A dye whose image spans less than this is gone."""
_HARSH = 3.0
"""A curve that stretches its dye's image more than this makes grain and the scan's own steps show."""
_NOTABLE = 0.08
"""The least loss of a dye that is put into words."""


def find_fading(y: Tensor, damage: Damage) -> Estimate | None:
    """Judge a picture (C, H, W) in its own depth. None unless it is in colour, and its dyes seem to have faded."""
    if len(y) != len(DYES) or (sampled := sample(y, _observed(y, damage), damage.white)) is None:
        return None
    description, network = describe(*(each[None] for each in sampled)), shipped_network(damage.device)
    features, ends = (torch.from_numpy(each).to(damage.device) for each in description[:2])
    confidence = network.classify(features).softmax(dim=1)[0, FADED].item()
    suspected, sure = _THRESHOLDS_IF_FLAT if np.diff(description.ends).max() < _FLAT else _THRESHOLDS
    if confidence < suspected:
        return None
    doubt = "it may also be the scene's own light or colour" if confidence < sure else None
    if description.colourfulness[0] < (_TONED if confidence < _CERTAIN else _TONED / 2):
        doubt = "the picture has so little other colour that it may be a toned monochrome print"
    if doubt and not damage.repairs_unsure:
        return Estimate(damage.noting("fading", Finding(_CAST, left=doubt)), confidence)
    scanned = ends[..., :1] + ends.diff() * torch.linspace(0, 1, _POINTS, dtype=ends.dtype, device=damage.device)
    restored = network.restore(features, ends, scanned).clamp_min(0)
    finding = _finding(scanned[0].cpu().double().numpy(), restored[0].cpu().double().numpy())
    if doubt and not finding.left:
        finding = replace(finding, risk="the cast that was removed may have been the picture's own")
    return Estimate(damage.noting("fading", finding), confidence)


def _observed(y: Tensor, damage: Damage) -> Tensor | None:
    """The mask (H, W), unless the picture has been enlarged since."""
    mask = damage.tensors.get("mask")
    return None if mask is None or mask.shape[-2:] != y.shape[1:] else mask[(0,) * (mask.ndim - 2)]


def _finding(scanned: np.ndarray, restored: np.ndarray) -> Finding:
    """From points (3, N) of the curves."""
    spans = np.ptp(scanned, axis=1)
    if spans.min() < _FAINTEST:
        return Finding("faded dyes", left=f"too little of the {DYES[spans.argmin()]} dye remains to tell its colours")
    curves = {dye: whole_curve(*points) for dye, *points in zip(DYES, scanned, restored, strict=True)}
    losses = {dye: _loss(*points) for dye, *points in zip(DYES, scanned, restored, strict=True)}
    stretches = np.ptp(restored, axis=1) / spans
    risk = (
        f"the {DYES[stretches.argmax()]} dye's contrast was raised {stretches.max():.1f} times, and its grain with it"
    )
    return Finding(
        _words(losses), {"curves": curves, "losses": losses}, risk=risk if stretches.max() > _HARSH else None
    )


def _loss(scanned: np.ndarray, restored: np.ndarray) -> float:
    """The share of its density that a dye has lost: 1 less the power in Daniell's (2016) model of gain and power."""
    power = np.polyfit(np.log(restored[1:].clip(0.01)), np.log(scanned[1:].clip(0.01)), 1)[0]
    return round(float(np.clip(1 - power, 0, 1)), 2)


def _words(losses: dict[str, float]) -> str:
    worst = sorted((dye for dye in DYES if losses[dye] >= _NOTABLE), key=lambda dye: -losses[dye])
    if not worst:
        return "discoloured dyes, with little loss of density"
    first, *others = (f"{5 * round(20 * losses[dye])}%" for dye in worst)
    rest = "".join(f", {dye} {share}" for dye, share in zip(worst[1:], others, strict=True))
    return f"faded dyes: {worst[0]} has lost about {first}{rest}"
