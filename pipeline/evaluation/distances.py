"""How far apart two sets of features (N, D) are. The intervals are a jackknife's, over groups of rows."""

import math
from collections.abc import Callable

import numpy as np

LEAST_ROWS = 4
_GROUPS = 20

Estimate = tuple[float, tuple[float, float]]


def _groups(one: np.ndarray, other: np.ndarray) -> tuple[list[np.ndarray], list[np.ndarray]]:
    count = min(_GROUPS, len(one), len(other))
    return np.array_split(one.astype(np.float64), count), np.array_split(other.astype(np.float64), count)


def _jackknife(statistic: Callable[[np.ndarray], float], count: int) -> Estimate:
    """`statistic` takes a weight of 0 or 1 for each group."""
    from scipy.special import stdtrit

    value, without = statistic(np.ones(count)), [statistic(weights) for weights in 1 - np.eye(count)]
    margin = float(stdtrit(count - 1, 0.975) * math.sqrt(count - 1) * np.std(without))
    return value, (value - margin, value + margin)


def frechet_distance(one: np.ndarray, other: np.ndarray) -> Estimate:
    """Between the Gaussians with their means and covariances. It is too high for few rows, hence a floor beside it."""
    sums = [
        [np.array(each) for each in zip(*((len(part), part.sum(axis=0), part.T @ part) for part in parts), strict=True)]
        for parts in _groups(one, other)
    ]

    def statistic(weights: np.ndarray) -> float:
        means, roots = [], []
        for counts, firsts, seconds in sums:
            count = weights @ counts
            mean = weights @ firsts / count
            values, vectors = np.linalg.eigh(np.tensordot(weights, seconds, 1) - count * np.outer(mean, mean))
            means.append(mean)
            roots.append(vectors * np.sqrt(values.clip(0) / (count - 1)))
        # The trace of √(Σ₁Σ₂) is the nuclear norm of the product of their roots, whatever their ranks.
        shared = np.linalg.norm(roots[0].T @ roots[1], "nuc")
        return float(np.square(means[0] - means[1]).sum() + np.square(roots).sum() - 2 * shared)

    return _jackknife(statistic, len(sums[0][0]))


def kernel_distance(one: np.ndarray, other: np.ndarray) -> Estimate:
    """The unbiased squared MMD with the kernel (x·y / D + 1)³ (Bińkowski et al., 2018)."""
    ones, others = _groups(one, other)

    def sums(rows: list[np.ndarray], columns: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """For each two groups, the kernel's sum and the number of pairs of rows. No row is paired with itself."""
        totals, pairs = np.zeros((2, len(rows), len(rows)))
        for down, across in np.ndindex(totals.shape):
            kernel = (rows[down] @ columns[across].T / one.shape[1] + 1) ** 3
            same = rows[down] is columns[across]
            totals[down, across] = kernel.sum() - same * kernel.trace()
            pairs[down, across] = kernel.size - same * len(kernel)
        return totals, pairs

    terms = (1, sums(ones, ones)), (1, sums(others, others)), (-2, sums(ones, others))
    return _jackknife(
        lambda w: float(sum(factor * (w @ totals @ w) / (w @ pairs @ w) for factor, (totals, pairs) in terms)),
        len(ones),
    )
