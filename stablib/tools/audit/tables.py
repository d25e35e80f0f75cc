"""The tables of an audit's page. Bounds are rounded to their safe side, and come early in a row."""

import math
from collections.abc import Sequence
from decimal import ROUND_CEILING, Context, Decimal

import numpy as np
import pandas as pd

from stablib.engine.robustness import PROVEN, UNDECIDED, WRONG
from stablib.tools.audit.case import Case
from stablib.tools.audit.findings import Findings, per_class, sample_table, side_by_side
from stablib.tools.audit.outcomes import ATTACKED, UNTRIED
from stablib.tools.audit.summary import down, up

__all__ = ["changes", "classes", "distances", "nearest_samples", "norms", "outcomes"]


def distances(findings: Sequence[Findings]) -> pd.DataFrame:
    """Return each model's bracket on the mean distance, and its interval for new data."""
    rows = []
    for each in findings:
        found, (low, high) = each.stability, each.stability.interval()
        checked = found.search.checked if found.search else 0
        row = {"model": each.name, **_bracket(found.lower, found.upper)}
        row["95% interval"] = f"{down(low)} to {up(high)}" if math.isfinite(high) else "none"
        row |= _errors(found.lower_stderr, found.upper_stderr)
        nearer = f"{found.search.nearer:.1%} on {checked}" if found.search and checked else None
        rows.append(row | {"how much nearer high effort came": nearer or "not checked"})
    return pd.DataFrame(rows)


def classes(case: Case, findings: Findings) -> pd.DataFrame:
    """Return `per_class` as the page shows it."""
    return pd.DataFrame(
        {"class": row["class"], **_bracket(row["lower"], row["upper"]), "samples": row["samples"]}
        | ({"accuracy (%)": f"{100 * row['accuracy']:.1f}"} if "accuracy" in row else {})
        | _errors(row["± lower"], row["± upper"])
        | {"number": row["number"]}
        for row in per_class(case, findings).to_dict("records")
    )


def nearest_samples(case: Case, findings: Findings, count: int = 6) -> pd.DataFrame:
    """Return the samples that lie nearest to the boundary."""
    names = {"predicted_name": "predicted", "boundary_class_name": "becomes"}
    names |= {"label_name": "label", "outcome": "outcome at ε", "file": "file"}
    return pd.DataFrame(
        {"sample": row["sample"], **_bracket(row["lower"], row["upper"])}
        | {shown: row[name] for name, shown in names.items() if name in row}
        for row in sample_table(case, findings).nsmallest(count, "upper").to_dict("records")
    )


def changes(case: Case, findings: Findings, count: int = 6) -> pd.DataFrame:
    """Return what an estimator's witnesses change, in the nearest rows and all that were broken."""
    found, before, rows = findings.at_norm, pd.DataFrame(case.test.table), []
    assert found and case.test.columns
    near = found.samples.query("found").sort_values("upper", kind="stable")
    is_shown = np.arange(len(near)) < count
    if findings.outcomes is not None:
        is_shown |= findings.outcomes[near.index].eq(ATTACKED).to_numpy()
    for i, sample in near[is_shown].iterrows():
        old, new = (case.test.class_names[sample[c]] for c in ("predicted", "boundary_class"))
        about = {"sample": case.test.rows[i], "predicted": old, "becomes": new}
        for k, value in enumerate(found.points[i].tolist()):
            if not math.isnan(value) and value != (own := before.iloc[i, k]):
                # As many digits as it takes to show a difference.
                digits = next(n for n in range(6, 18) if f"{own:.{n}g}" != f"{value:.{n}g}")
                change = {"from": f"{own:.{digits}g}", "to": f"{value:.{digits}g}"}
                rows.append(about | {"column": case.test.columns[k]} | change)
    return pd.DataFrame(rows, columns=["sample", "predicted", "becomes", "column", "from", "to"])


def outcomes(findings: Sequence[Findings]) -> pd.DataFrame:
    """Count each model's samples by what becomes of them within the attack's radius."""
    return pd.DataFrame(
        {"model": each.name}
        | {o: each.outcomes.eq(o).sum() for o in (PROVEN, ATTACKED, WRONG, UNDECIDED, UNTRIED)}
        for each in findings
        if each.outcomes is not None
    )


def norms(findings: Sequence[Findings]) -> pd.DataFrame:
    """Return the Lipschitz bounds and the norm products, which may exceed any float."""

    def plain(log10: float) -> str:
        value = Context(3, ROUND_CEILING).plus(Context(12).power(10, Decimal(log10)))
        return f"{value:,f}" if -3 <= value.adjusted() < 6 else f"{value:g}"

    table = side_by_side(findings, lambda f: {k: plain(v) for k, v in f.numbers["norms"].items()})
    return table.assign(quantity=table["quantity"].str.replace("1,inf", "(1,∞)"))


def _bracket(lower: float, upper: float) -> dict[str, str]:
    return {"proven ℓ2": down(lower), "attacked ℓ2": up(upper) if upper < math.inf else "not found"}


def _errors(*both: float) -> dict[str, str]:
    """One sample has no standard error, and neither has an infinite mean."""
    texts = (f"{error:.2g}" if math.isfinite(error) else "none" for error in both)
    return dict(zip(("± proven", "± attacked"), texts, strict=True))
