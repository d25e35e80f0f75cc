"""The measurements of an audit, and the tables that the notebook shows."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object
from torch import nn

from stablib.bounds.norms import model_norms
from stablib.bounds.result import Bound
from stablib.display.exports import write_csv
from stablib.engine.attacks.within_radius import DoubtfulResult, pgd, robust_error
from stablib.engine.certificates.lipschitz import METHODS, chain_bound
from stablib.engine.certificates.tuning.budget import ALLOWANCE, allowing
from stablib.engine.certificates.tuning.work import PER_SECOND
from stablib.engine.network.classifier import margins, percentile, prepare
from stablib.engine.network.isolation import isolated
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.robustness import PROVEN, WRONG, measure_robustness
from stablib.engine.schedule import CutShort, within
from stablib.engine.stability import Stability, measure_stability, standard_error
from stablib.progress import working
from stablib.tools.audit.case import Case
from stablib.tools.audit.estimators import distances_of
from stablib.tools.audit.folder import SAMPLES, replacing
from stablib.tools.audit.models import Subject
from stablib.tools.audit.outcomes import ATTACKED, by_distance, outcomes_of
from stablib.tools.readers.samples import Samples
from stablib.tools.readers.splits import repeats

__all__ = [
    "chance_warning",
    "examine",
    "per_class",
    "sample_table",
    "side_by_side",
    "write_samples",
]

_PROOF_WORK = 15 * PER_SECOND  # for the distances, so that a small CNN's audit takes a minute
# Without --seconds, each kind of proof at ε gets this much work, so that an audit repeats exactly.
_RADIUS_WORK = {"low": 12 * PER_SECOND, "default": 12 * PER_SECOND, "high": 120 * PER_SECOND}
_TOO_LOW = "the robust error may be too low"
_LEAST_SECONDS = 0.01  # that a step is given once the deadline has passed
_MORE_TIME = "lower --limit, or allow more time with --seconds"
_DOUBTS = (DoubtfulResult, CutShort)


@dataclass(frozen=True)
class Findings:
    """What an audit found out about one model.

    Attributes:
        numbers: labelled tables. Those under "norms" are logarithms to base 10.
        missing: what is absent, and why.
        outcomes: of each sample within the attack's radius; None if there is no radius.
        at_norm: an estimator's distances, in the attack's norm if there is a radius.
    """

    name: str
    stability: Stability
    numbers: dict[str, dict[str, float]]
    bounds: list[Bound]
    missing: list[str]
    doubts: tuple[str, ...] = ()
    outcomes: pd.Series | None = None
    at_norm: Stability | None = None

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.stability.samples.get("correct", math.nan)))


@isolated
def examine(case: Case, subject: Subject) -> Findings:
    """Make every measurement of the audit on one model."""
    with (
        warnings.catch_warnings(record=True) as caught,
        allowing(ALLOWANCE if case.options.effort == "high" else _PROOF_WORK),
    ):
        for category in _DOUBTS:
            warnings.simplefilter("always", category)
        findings = (_examined_estimator if case.has_estimator else _examined)(case, subject)
    doubts = [*findings.doubts, *(str(each.message) for each in caught if each.category in _DOUBTS)]
    is_cut = any(doubt.startswith(f"{_TOO_LOW}: the time ran out") for doubt in doubts)
    if is_cut and findings.numbers["errors"].pop("robust gap", None) is not None:
        findings.missing.append("The robust gap: the time ran out during an attack (--seconds).")
    return replace(findings, doubts=tuple(dict.fromkeys(doubts)))


def _examined(case: Case, subject: Subject) -> Findings:
    test, model, missing = case.test, subject.model, list[str]()
    end = case.options.seconds and time.monotonic() + case.options.seconds

    def left(share: float = 1 / 3) -> float | None:
        """Each step may take a third of the time that is left, and the last one all of it."""
        return end and max(_LEAST_SECONDS, share * (end - time.monotonic()))

    with working(f"{subject.name}: distances and certificates for {len(test.x)} samples"):
        effort = case.options.effort
        found = measure_stability(
            model, test.x, test.y, effort=effort, seconds=left(), **case.reading
        )
        if test.columns and found.moves is not None:
            found.moves.columns = test.columns
        if "interrupted" in (found.cut_short or ""):
            raise KeyboardInterrupt
    with working(f"{subject.name}: errors on the training samples"):
        train = _training_errors(case, model, left())
    gaps = {
        f"margin, percentile {k}": np.percentile(found.samples["margin"], k) for k in (1, 5, 50)
    }
    numbers = {"errors": {}, "margins": gaps, "norms": {}, "certified": {}}
    doubts = [f"the upper bound may be too high: {doubt}" for doubt in found.doubts]
    findings, outcomes = Findings(subject.name, found, numbers, [], missing), None
    with working(f"{subject.name}: margins and norms"):
        if not within(left(), lambda: _add_margin_and_norms(case, subject, findings)):
            missing.append("Some of the margins and norms: the time ran out (--seconds).")
    if case.threat:
        with (
            working(f"{subject.name}: attacks and proofs at ε"),
            allowing(_RADIUS_WORK[effort]),
        ):
            fates = measure_robustness(model, test.x, test.y, seconds=left(1), **case.threat)
        if "interrupted" in (fates.cut_short or ""):
            raise KeyboardInterrupt
        outcomes = outcomes_of(case, fates, found)
        numbers["certified"] = {} if fates.reason else _error_bracket(outcomes)
        told = [*fates.doubts, *[fates.cut_short] * fates.is_unfinished]
        doubts += [f"{_TOO_LOW}: {each}" for each in told]
    numbers["errors"] = _error_table(case, found, outcomes, train, missing)
    missing[:0] = _absent(case, found)
    return replace(findings, doubts=tuple(doubts), outcomes=outcomes)


def _examined_estimator(case: Case, subject: Subject) -> Findings:
    """Its distances, in the attack's norm too, settle everything."""
    options, model, threat = case.options, subject.model, case.threat
    calls = 1 + bool(threat) * ((options.norm != "l2") + bool(case.train))
    given = case.reading | {"effort": options.effort}
    given["seconds"] = options.seconds and options.seconds / calls

    def measured(part: Samples, norm: str) -> Stability:
        with working(f"{subject.name}: {norm} distances for {len(part.x)} samples"):
            return distances_of(model, part, norm=norm, **given)

    found = measured(case.test, "l2")
    at_norm = measured(case.test, options.norm) if threat and options.norm != "l2" else found
    outcomes, train = by_distance(case, at_norm) if threat else None, {}
    if (part := case.train) and part.y is not None:
        train["clean"] = np.mean(model.predict(part.table) != model.classes_[part.y.numpy()])
        if threat:
            fates = by_distance(case, measured(part, options.norm))
            train["robust"] = fates.isin([WRONG, ATTACKED]).mean()
    missing = _absent(case, found)
    errors = _error_table(case, found, outcomes, train, missing)
    certified = {} if outcomes is None or at_norm.reason else _error_bracket(outcomes)
    numbers = {"errors": errors, "margins": {}, "norms": {}, "certified": certified}
    doubts = tuple(f"the upper bound may be too high: {doubt}" for doubt in found.doubts)
    return Findings(subject.name, found, numbers, [], missing, doubts, outcomes, at_norm)


def _absent(case: Case, found: Stability) -> list[str]:
    """Say what the options, the data or the search for the boundary did not allow."""
    advice = found.note and found.note.replace("pass fewer rows, or method='local'", _MORE_TIME)
    reasons = {
        "Robust errors"
        + ", the margin γ and the ARC bound" * (not case.has_estimator): not case.threat
        and "they need the radius of an attack, in the units of these features (--epsilon)",
        "Certificates": found.reason,
        "The tightest certificate": advice,
        "A tighter bracket": found.cut_short,
        "The ARC bound": case.threat
        and not case.has_estimator
        and case.units is not None
        and "it is stated for an attack in the features' own units",
        "A finite upper bound on S(f)": found.not_found
        and f"no boundary point was found for {found.not_found} samples",
        "Accuracy": case.test.y is None and "the data has no labels",
        "The clean and robust gaps": not case.train and "no training data was given (--train-data)",
    }
    return [f"{what}: {why}." for what, why in reasons.items() if why]


def _training_errors(case: Case, model: nn.Module, seconds: float | None) -> dict[str, float]:
    train = {}
    if (part := case.train) and part.y is not None:
        classifier, x = prepare(model, part.x, threshold=case.options.threshold)
        train["clean"] = float((classifier.labels(x).cpu() != part.y).double().mean())
        if case.threat:
            train["robust"] = robust_error(model, part.x, part.y, seconds=seconds, **case.threat)
    return train


def _error_table(
    case: Case,
    found: Stability,
    outcomes: pd.Series | None,
    train: dict[str, float],
    missing: list[str],
) -> dict[str, float]:
    """Return the errors in per cent, given those on the training samples."""
    wrong = {} if outcomes is None else {"robust": outcomes.isin([WRONG, ATTACKED])}
    if case.test.y is None:
        return {"predictions changed by attack": 100 * wrong["robust"].mean()} if wrong else {}
    wrong = {"clean": ~found.samples["correct"]} | wrong
    table = {f"{kind} test error": 100 * rows.mean() for kind, rows in wrong.items()}
    if (part := case.train) is None:
        return table
    table |= {f"{kind} training error": 100 * error for kind, error in train.items()}
    if case.has_estimator:  # its rows may hold text and gaps
        seen, own = (
            hash_pandas_object(pd.DataFrame(p.table), index=False) for p in (part, case.test)
        )
        is_new = ~own.isin(seen).to_numpy()
    else:
        is_new = ~repeats(part.x, case.test.x).numpy()
    if is_new.mean() < 0.5:
        missing.append("The clean and robust gaps: most test samples are also training samples.")
        return table
    if count := (~is_new).sum():
        missing.append(f"The gaps leave out {count} test samples that are also training samples.")
    return table | {f"{k} gap": 100 * (wrong[k][is_new].mean() - train[k]) for k in train}


def _add_margin_and_norms(case: Case, subject: Subject, findings: Findings) -> bool:
    """Add each as soon as it is known, since a deadline may stop this. Returns True at the end."""
    numbers, gamma = findings.numbers, math.nan
    if case.threat:
        try:
            gamma = _attacked_margin(subject.model, case.train or case.test, case.threat)
            numbers["margins"]["γ: true class's margin under attack, percentile 5"] = gamma
        except ValueError as refusal:
            findings.missing.append(f"The margin γ: {str(refusal).partition('. ')[0]}.")
    absent = "Lipschitz bounds, norm products and the ARC bound"
    try:
        numbers["norms"] |= _lipschitz_bounds(case, subject)
        absent = "Norm products and the ARC bound"
        products, findings.bounds[:] = _norms_and_bounds(case, subject, gamma)
        numbers["norms"] |= products
    except UnsupportedModel as refusal:
        findings.missing.append(f"{absent}: {refusal}.")
    if findings.bounds and not gamma > 0:
        findings.missing.append(
            "The ARC bounds for the ramp loss: the margin γ under attack is not positive."
        )
    return True


def _attacked_margin(model: nn.Module, part: Samples, threat: dict[str, Any]) -> float:
    classifier, x = prepare(model, part.x, threshold=threat["threshold"])
    y = classifier.labels(x) if part.y is None else part.y.to(x.device)
    attacked = pgd(model, x, y, step_size=threat["epsilon"] / 4, steps=20, **threat)
    return percentile(margins(classifier.scores_and_labels(attacked)[0], y), 5)


def _lipschitz_bounds(case: Case, subject: Subject) -> dict[str, float]:
    classifier, x = prepare(subject.model, case.test.x, labelled=False)
    graph = classifier.graph(x)
    return {f"Lipschitz bound, {m}": math.log10(chain_bound(graph, m) or 1e-300) for m in METHODS}


def _error_bracket(outcomes: pd.Series) -> dict[str, float]:
    least, most = 100 * outcomes.isin([WRONG, ATTACKED]).mean(), 100 * (outcomes != PROVEN).mean()
    return {"samples": len(outcomes), "witnessed: at least": least, "proven: at most": most}


def _norms_and_bounds(
    case: Case, subject: Subject, gamma: float
) -> tuple[dict[str, float], list[Bound]]:
    part, p = case.train or case.test, 2 if case.options.norm == "l2" else math.inf
    norms = model_norms(subject.model, part.x)
    powers = {
        f"norm product, {k}": norms.log_product(k) / math.log(10) for k in ("frobenius", "1,inf")
    }
    if not case.threat or case.units is not None:
        return powers, []
    setting: dict[str, Any] = {"n": part.total, "epsilon": case.options.epsilon, "p": p}
    ramp = norms.bounds(gamma=gamma, **setting)[:5] if gamma > 0 else []
    return powers, [norms.theorem_5(**setting), *ramp]


def side_by_side(
    findings: Sequence[Findings], column: Callable[[Findings], dict[str, Any]]
) -> pd.DataFrame:
    """Return a row for each quantity and a column for each model."""
    return pd.DataFrame({f.name: column(f) for f in findings}).rename_axis("quantity").reset_index()


def per_class(case: Case, findings: Findings) -> pd.DataFrame:
    """Return the bracket for each true class, or each predicted one, the least stable first."""
    samples = findings.stability.samples
    rows = [
        {"class": case.test.class_names[index], "number": index, "samples": len(part)}
        | ({"accuracy": part["correct"].mean()} if "correct" in part else {})
        | {"lower": part["lower"].mean(), "± lower": standard_error(part["lower"])}
        | {"upper": part["upper"].mean(), "± upper": standard_error(part["upper"])}
        for index, part in samples.groupby("label" if "label" in samples else "predicted")
    ]
    return pd.DataFrame(rows).sort_values("upper", kind="stable")


def chance_warning(case: Case, findings: Findings) -> str | None:
    """Chance is the larger of a blind guess and always naming the commonest label."""
    if case.test.y is None:
        return None
    shares, classes = case.test.y.bincount() / len(case.test.y), len(case.test.class_names)
    predicted = findings.stability.samples["predicted"].value_counts(normalize=True)
    by_luck = sum(float(share) * predicted.get(k, 0) for k, share in enumerate(shares))
    chance = max(1 / classes, by_luck)
    if findings.accuracy > chance + 0.15 * (1 - chance) or findings.accuracy == 1:
        return None
    suspects = (
        "--scale, --mean, --std, --layout and --classes, and that the weights are the trained ones"
    )
    return (
        f"Warning: the accuracy of {findings.name} is {findings.accuracy:.1%}, near chance "
        f"({chance:.1%}). The data may be scaled or ordered differently than in training: check "
        f"{'its columns' if case.has_estimator else suspects}."
    )


def sample_table(case: Case, findings: Findings) -> pd.DataFrame:
    """Return a row for each sample, with its bracket and the names of its classes."""
    table, names = findings.stability.samples.copy(), dict(enumerate(case.test.class_names))
    for column in ("predicted", "boundary_class", "label"):
        if column in table:
            table[f"{column}_name"] = table[column].map(names).fillna("")
    table.insert(0, "sample", case.test.rows)
    if findings.outcomes is not None:
        table["outcome"] = findings.outcomes
    if case.test.columns and (moves := findings.stability.moves) is not None:
        table = table.join(moves.set_axis(case.test.columns, axis=1).add_prefix("move of "))
    if case.test.files:
        table.insert(1, "file", case.test.files)
    return table.assign(model=findings.name)


def write_samples(case: Case, findings: Sequence[Findings]) -> None:
    """Write every model's `sample_table` to samples.csv."""
    table = pd.concat(sample_table(case, each) for each in findings)
    with replacing(case.out_dir.resolve(), case.options, [SAMPLES]) as draft:
        write_csv(draft / SAMPLES, table)
