"""95% confidence intervals, and their formatting."""

import math
from collections.abc import Sequence
from typing import SupportsFloat

import numpy as np

Sample = np.ndarray | Sequence[float]


def _compute_t_quantile(degrees_of_freedom: float) -> float:
    # With t = sqrt(df) tan(angle), the density of the angle is proportional to cos(angle) ** (df - 1).
    angles = np.linspace(0, min(np.pi / 2, 20 / np.sqrt(degrees_of_freedom)), 10_001)
    area = np.cumsum(np.cos((angles[1:] + angles[:-1]) / 2) ** (degrees_of_freedom - 1))
    return float(np.sqrt(degrees_of_freedom) * np.tan(np.interp(0.95 * area[-1], area, angles[1:])))


def interval(values: Sample, baseline: Sample | None = None) -> list[float] | None:
    """Student's interval for the mean of `values`, or Welch's for that mean minus the mean of `baseline`."""
    samples = [values] if baseline is None else [values, baseline]
    sizes = np.array([len(sample) for sample in samples])
    if sizes.min() < 2:
        return None
    mean = float(np.mean(values) - (0 if baseline is None else np.mean(baseline)))
    variances = np.array([np.var(sample, ddof=1) for sample in samples]) / sizes
    if not variances.any():
        return [mean, mean]
    degrees_of_freedom = 1 / ((variances / variances.sum()) ** 2 / (sizes - 1)).sum()
    half_width = _compute_t_quantile(degrees_of_freedom) * math.sqrt(variances.sum())
    return [mean - half_width, mean + half_width]


def count_decimals(*values: SupportsFloat) -> int:
    """Return the decimals, at least one, that show three digits of the largest value."""
    largest = max(abs(float(value)) for value in values)
    return max(1, 2 - math.floor(math.log10(largest))) if 0 < largest < math.inf else 1


def text(mean: float, bounds: Sequence[float] | None, digits: int = 1, sign: str = "+") -> str:
    """Format as in +12.6 [-8.4, +33.6]."""
    mean_text, *bound_texts = (f"{x:{sign}.{digits}f}" for x in (mean, *(bounds or ())))
    return f"{mean_text} [{', '.join(bound_texts)}]" if bounds else mean_text
