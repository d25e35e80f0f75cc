"""The sentences that open an audit: what is proven, what is witnessed, and what to doubt."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from stablib.tools.audit.case import Case
from stablib.tools.audit.findings import Findings


def proven(case: Case, each: Findings) -> list[str]:
    """Say what the certificates prove of one model."""
    lower, share = each.stability.lower, each.certified
    lines = [
        f"The mean distance is at least {down(lower)}."
        if lower > 0
        else "No distance is certified; the reason is under “What could not be computed”."
    ]
    if share:
        lines.append(
            f"{_threat(case)} at most {up(share.percent)}% of {share.samples} samples "
            f"{_outcome(case)}."
        )
    return [f"{each.name}. {line}" for line in lines]


def witnessed(case: Case, each: Findings) -> list[str]:
    """Say what the attacks found on one model."""
    upper, share = each.stability.upper, each.attacked
    lines = [
        f"The mean distance is at most {up(upper)}."
        if math.isfinite(upper)
        else f"No other label was found for {each.stability.not_found} samples."
    ]
    if case.test.columns and each.stability.search and each.stability.search.found.any():
        most = each.stability.search.features.head(5).items()
        shares = ", ".join(f"{name} ({part:.0%})" for name, part in most)
        lines.append(f"The largest shares of the squared moves fall on {shares}.")
    if share:
        lines.append(
            f"{_threat(case)} at least {down(share.percent)}% of {share.samples} samples "
            f"{_outcome(case)}."
        )
    return [f"{each.name}. {line}" for line in lines]


def reservations(each: Findings) -> list[str]:
    """Say how wide the bracket is, and how the search was checked."""
    found, lines = each.stability, []
    if found.lower > 0 and math.isfinite(found.upper):
        lines.append(
            f"The upper bound is {found.upper / found.lower:.3g} times the lower, and the truth "
            "may lie anywhere between."
        )
    lines.append(
        f"On {found.search.checked} samples, a search at high effort came "
        f"{found.search.nearer:.1%} nearer."
        if found.search and found.search.checked
        else "The search was not repeated at higher effort, as only a sign of trouble prompts that."
    )
    return [f"{each.name}. {line}" for line in lines]


def down(value: float, rounding: str = ROUND_FLOOR) -> str:
    """Round a lower bound down to three digits."""
    return f"{float(Context(3, rounding).create_decimal(f'{value:.12g}')):g}"


def up(value: float) -> str:
    """Round an upper bound up to three digits."""
    return down(value, ROUND_CEILING)


def _threat(case: Case) -> str:
    return f"Within {case.options.epsilon:.3g} in the {case.options.norm} norm,"


def _outcome(case: Case) -> str:
    return "can be given another label" if case.test.y is None else "are wrong, or can be made so"
