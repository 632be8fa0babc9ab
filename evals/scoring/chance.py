"""How much of a score could be chance."""

import math

from sluiceway.evals.scoring.report import Share

Z_95 = 1.959963984540054


def share(right: int, of: int) -> Share:
    """A proportion with its Wilson interval, which stays honest for few runs and near 0% and 100%."""
    if not of:
        return Share(0, 0, None, None, None)
    value, pull = right / of, Z_95**2 / of
    centre = (value + pull / 2) / (1 + pull)
    reach = Z_95 * math.sqrt((value * (1 - value) + pull / 4) / of) / (1 + pull)
    return Share(right, of, value, centre - reach if right else 0.0, centre + reach if right < of else 1.0)


def mcnemar(fixed: int, broken: int) -> float:
    """The exact two-sided chance of so uneven a split of flips, if both versions were equally good."""
    flips = fixed + broken

    def chance_of(count: int) -> float:
        ways = math.lgamma(flips + 1) - math.lgamma(count + 1) - math.lgamma(flips - count + 1)
        return math.exp(ways - flips * math.log(2))

    return min(1.0, 2 * sum(map(chance_of, range(min(fixed, broken) + 1))))


def paired_interval(fixed: int, broken: int, pairs: int) -> tuple[float, float]:
    """The 95% interval of a change in accuracy on the same inputs (Agresti and Min's)."""
    size, change = pairs + 2, fixed - broken
    reach = Z_95 * math.sqrt(fixed + broken + 1 - change**2 / size) / size
    return max(-1.0, change / size - reach), min(1.0, change / size + reach)
