"""The sentences that open an audit: its answer, what is proven, and what to doubt."""

import math
from decimal import ROUND_CEILING, ROUND_FLOOR, Context

from stablib.engine.network.inputs import box_in_words
from stablib.engine.robustness import PROVEN, WRONG
from stablib.tools.audit.case import Case
from stablib.tools.audit.findings import Findings
from stablib.tools.audit.outcomes import ATTACKED, UNTRIED

__all__ = ["answer", "down", "on_the_norms", "proven", "reservations", "up", "witnessed"]

NORM_NAMES = {"l2": "ℓ2", "linf": "ℓ∞"}


def answer(case: Case, each: Findings) -> str:
    """Say how many samples were broken and how many are proven safe, or else how far they lie."""
    found, count = each.stability, len(each.stability.samples)
    if each.outcomes is None:
        right = "" if case.test.y is None else f" is right on {each.accuracy:.1%} of them, and"
        return (
            f"On {count:,} samples, {each.name}{right} has a mean ℓ2 distance to the boundary "
            f"between {down(found.lower)} and {up(found.upper)}, {box_in_words(case.box)}. No "
            "radius was given to attack at."
        )
    wrong, broken, safe = (int(each.outcomes.eq(o).sum()) for o in (WRONG, ATTACKED, PROVEN))
    low, high = down(100 * safe / count), up(100 * (count - wrong - broken) / count)
    share = "the share of predictions that hold" if case.test.y is None else "robust accuracy"
    already = f", and {wrong:,} more are misclassified as they are" if wrong else ""
    span = f"is {low}%" if safe + wrong + broken == count else f"lies between {low}% and {high}%"
    return (
        f"{each.name}, {_threat(case)}: an attack broke {broken:,} of {count:,} samples{already}. "
        f"{safe:,} are proven safe, so {share} {span}."
    )


def on_the_norms(case: Case) -> str:
    """Say how the distances relate to the attack's radius."""
    if not case.threat:
        return "Distances are in the ℓ2 norm: the Euclidean length of a change."
    if case.options.norm == "l2":
        return "The distances and ε are both in the ℓ2 norm, so they can be compared."
    epsilon, features = case.threat["epsilon"], case.test.x[0].numel()
    if case.has_estimator and case.units is not None:
        features = int(case.units.count_nonzero())
    return (
        f"The distances are in the ℓ2 norm and ε is in ℓ∞, so the two cannot be compared: a change "
        f"of {epsilon:.3g} in each of the {features:,} features has an ℓ2 length of "
        f"{epsilon * math.sqrt(features):.3g}."
    )


def proven(case: Case, each: Findings) -> list[str]:
    """Say what the certificates prove of one model."""
    lines = [
        f"The mean ℓ2 distance is at least {down(each.stability.lower)}."
        if each.stability.lower > 0
        else "No distance is proven; the reason is under “What could not be computed”."
    ]
    if each.outcomes is not None and each.numbers["certified"]:
        lines.append(_errors(case, each, "at most", up(100 * each.outcomes.ne(PROVEN).mean())))
        if untried := each.outcomes.eq(UNTRIED).sum():
            lines.append(
                f"That counts {untried:,} samples for which there was no time to try a proof. "
                "Allow more with --seconds, or lower --limit."
            )
    return [f"{each.name}. {line}" for line in lines]


def witnessed(case: Case, each: Findings) -> list[str]:
    """Say what the attacks found on one model."""
    lines = [
        f"The mean ℓ2 distance is at most {up(each.stability.upper)}."
        if math.isfinite(each.stability.upper)
        else f"No other label was found for {each.stability.not_found} samples."
    ]
    if case.test.columns and each.stability.search and each.stability.search.found.any():
        most = each.stability.search.features.head(5).items()
        shares = ", ".join(f"{name} ({part:.0%})" for name, part in most)
        lines.append(f"The largest shares of the squared moves fall on {shares}.")
    if held := each.stability.held:
        lines.append(f"Held still: {', '.join(f'{name} ({why})' for name, why in held.items())}.")
    if each.outcomes is not None:
        share = 100 * each.outcomes.isin([WRONG, ATTACKED]).mean()
        lines.append(_errors(case, each, "at least", down(share)))
    return [f"{each.name}. {line}" for line in lines]


def reservations(each: Findings) -> list[str]:
    """Say how wide the bracket is, and how the search was checked."""
    found, lines = each.stability, []
    if "milp" in found.methods and found.upper <= 1.001 * found.lower:
        return [f"{each.name}. The two bounds meet, so these samples' distances are exact."]
    if found.lower > 0 and math.isfinite(found.upper):
        lines.append(
            f"The attacked distance is {found.upper / found.lower:.3g} times the proven one, and "
            "the truth may lie anywhere between."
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
    norm = NORM_NAMES[case.options.norm]
    return f"within ε = {case.options.epsilon:.3g} in {norm} and {box_in_words(case.box)}"


def _errors(case: Case, each: Findings, side: str, percent: str) -> str:
    fate = "can be given another label" if case.test.y is None else "are wrong, or can be made so"
    count = len(each.stability.samples)
    return f"Of {count:,} samples, {side} {percent}% {fate}, {_threat(case)}."
