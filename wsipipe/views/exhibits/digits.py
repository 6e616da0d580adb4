"""Numbers for a reader, with only the digits that mean something. Files keep them all."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Decimal

from wsipipe.results import Estimate

UNDEFINED = "–"
_USUAL_DECIMALS = 3


def _decimals(value: float, digits: int) -> int:
    """Those that give the value so many significant digits."""
    return max(0, digits - 1 - math.floor(math.log10(abs(value)))) if value else digits


def rough(value: float | None) -> str:
    """A figure without an interval: two significant digits, or as many as keep 0.996 from reading as perfect."""
    if value is None:
        return UNDEFINED
    decimals = 2 if abs(value) == 1 else _decimals(value, 2)
    return f"{value:z,.{decimals + (0.995 <= value < 1)}f}"


def p_value_text(value: float | None) -> str:
    """Such as "0.43", "0.012" or "< 0.001"."""
    if value is None:
        return UNDEFINED
    return "< 0.001" if value < 0.001 else f"{value:.{3 if value < 0.1 else 2}f}"


def estimate_texts(estimate: Estimate) -> tuple[str, str]:
    """The value and its interval, to the second digit of the interval's width. The ends are rounded outwards."""
    value, low, high = estimate.value, estimate.low, estimate.high
    if value is None or low is None or high is None or low == high:
        return rough(value), ""
    most = max(_USUAL_DECIMALS, _decimals(max(abs(low), abs(high)), 2))
    decimals = min(_decimals(high - low, 2), most)
    if low > 0 and high > 1:  # a hazard ratio's long upper tail must not round its lower end away
        decimals = max(decimals, min(_decimals(low, 2), most))

    def end(bound: float, rounding: str) -> str:
        steps = Decimal(f"{bound:.12g}").scaleb(decimals).to_integral_value(rounding)
        return f"{steps.scaleb(-decimals):z,.{decimals}f}"

    return f"{value:z,.{decimals}f}", f"{end(low, ROUND_FLOOR)} to {end(high, ROUND_CEILING)}"


def estimate_text(estimate: Estimate) -> str:
    """Such as "0.950 (0.931 to 0.968)"."""
    value, interval = estimate_texts(estimate)
    return f"{value} ({interval})" if interval else value
