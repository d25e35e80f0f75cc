"""The measurements of an audit, and the tables that the notebook shows."""

import math
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from stablib.bounds.norms import model_norms
from stablib.bounds.result import Bound
from stablib.display.exports import write_csv
from stablib.engine.attacks.within_radius import DoubtfulResult, pgd, robust_error
from stablib.engine.certificates.lipschitz import METHODS, chain_bound
from stablib.engine.certificates.tuning.budget import ALLOWANCE, allowing
from stablib.engine.certificates.tuning.work import PER_SECOND
from stablib.engine.network.classifier import margins, percentile, prepare
from stablib.engine.network.gradients import gradients_for
from stablib.engine.network.inputs import checked_labels
from stablib.engine.network.isolation import isolated
from stablib.engine.network.tracing import UnsupportedModel
from stablib.engine.schedule import CutShort, within
from stablib.engine.stability import Stability, measure_stability, standard_error
from stablib.progress import working
from stablib.tools.audit.case import Case
from stablib.tools.audit.models import Subject
from stablib.tools.audit.outcomes import ATTACKED, PROVEN, WRONG, after_attack, after_proofs
from stablib.tools.readers.samples import Samples

# Without --seconds, certificates are planned by estimates, so that an audit repeats exactly and a
# small CNN's takes about a minute.
_PROOF_SECONDS = 15
_LEAST_SECONDS = 0.01
_MORE_TIME = "lower --limit, or allow more time with --seconds"
_DOUBTS = (DoubtfulResult, CutShort)


@dataclass(frozen=True)
class Findings:
    """What an audit found out about one model.

    Attributes:
        numbers: labelled tables. Those under "norms" are logarithms to base 10.
        missing: what is absent, and why.
        outcomes: of each sample within the attack's radius; None if there is no radius.
    """

    name: str
    stability: Stability
    numbers: dict[str, dict[str, float]]
    bounds: list[Bound]
    missing: list[str]
    doubts: tuple[str, ...] = ()
    outcomes: pd.Series | None = None

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.stability.samples.get("correct", math.nan)))


@isolated
def examine(case: Case, subject: Subject) -> Findings:
    """Make every measurement of the audit on one model."""
    is_patient = case.options.effort == "high"
    with (
        warnings.catch_warnings(record=True) as caught,
        allowing(ALLOWANCE if is_patient else _PROOF_SECONDS * PER_SECOND),
    ):
        for category in _DOUBTS:
            warnings.simplefilter("always", category)
        findings = _examined(case, subject, _Clock(case.options.seconds))
    told = [str(each.message) for each in caught if each.category in _DOUBTS]
    return replace(findings, doubts=tuple(dict.fromkeys([*findings.doubts, *told])))


class _Clock:
    """Hands out shares of the time that is left, or None where there is no limit."""

    def __init__(self, seconds: float | None) -> None:
        self.end = seconds and time.monotonic() + seconds

    def share(self, part: float) -> float | None:
        return self.end and max(_LEAST_SECONDS, part * (self.end - time.monotonic()))


def _examined(case: Case, subject: Subject, clock: _Clock) -> Findings:
    test, missing, options = case.test, [], case.options
    with working(f"{subject.name}: distances and certificates for {len(test.x)} samples"):
        x = pd.DataFrame(test.x.numpy(), columns=test.columns) if test.columns else test.x
        setting: dict[str, Any] = {"box": case.box, "scale": case.units, "effort": options.effort}
        setting |= {"threshold": options.threshold, "seconds": clock.share(0.5)}
        found = measure_stability(subject.model, x, test.y, **setting)
    with working(f"{subject.name}: attacks"):
        outcomes = None
        if case.threat:
            outcomes = after_attack(case, subject.model, found, clock.share(0.3))
        errors = _errors(case, subject, outcomes, clock)
        margin = within(
            clock.share(0.2), lambda: _attacked_margin(case, subject, case.train or test)
        )
    gamma = math.nan if margin is None else margin
    doubts = [f"the upper bound may be too high: {doubt}" for doubt in found.doubts]
    scores, numbers = found.samples["margin"], {"errors": errors}
    numbers["margins"] = {
        f"score gap, percentile {k}": np.percentile(scores, k) for k in (1, 5, 50)
    }
    if case.threat:
        numbers["margins"]["γ: true class's lead under attack, percentile 5"] = gamma
    else:
        missing.append(
            "Robust errors, the margin γ and the ARC bound: they need the radius of an attack, in "
            "the units of these features (--epsilon)."
        )
    numbers["norms"], numbers["certified"], bounds = {}, {}, list[Bound]()
    with working(f"{subject.name}: norms and the certified error"):
        absent = "Certificates, Lipschitz bounds, norm products and the ARC bound"
        try:
            constants = within(clock.share(0.3), lambda: _lipschitz_bounds(case, subject))
            numbers["norms"] = constants or {}
            if outcomes is not None:
                outcomes = after_proofs(case, subject.model, found, outcomes, clock.share(0.8))
                numbers["certified"] = _error_bracket(outcomes)
            absent = "Norm products and the ARC bound"
            norms = within(clock.share(1), lambda: _norms_and_bounds(case, subject, gamma))
            products, bounds = norms or ({}, [])
            numbers["norms"] |= products
            if None in (margin, constants, norms):
                missing.append("Some of the margins and norms: the time ran out (--seconds).")
        except UnsupportedModel as refusal:
            missing.append(f"{absent}: {refusal}.")
    if bounds and not gamma > 0:
        missing.append(
            "The ARC bounds for the ramp loss: the margin γ under attack is not positive."
        )
    if found.reason and numbers["norms"]:
        missing.append(f"Certificates: {found.reason}.")
    if found.note:
        advice = found.note.replace("pass fewer rows, or method='local'", _MORE_TIME)
        missing.append(f"The tightest certificate: {advice}.")
    if found.cut_short:
        missing.append(f"A tighter bracket: {found.cut_short}.")
    if case.units is not None and case.threat:
        missing.append("The ARC bound: it is stated for an attack in the features' own units.")
    if found.not_found:
        missing.append(
            f"A finite upper bound on S(f): no boundary point was found for {found.not_found} "
            "samples."
        )
    if test.y is None:
        missing.append("Accuracy: the data has no labels.")
    if case.train is None:
        missing.append("The clean and robust gaps: no training data was given (--train-data).")
    return Findings(subject.name, found, numbers, bounds, missing, tuple(doubts), outcomes)


def _errors(
    case: Case, subject: Subject, outcomes: pd.Series | None, clock: _Clock
) -> dict[str, float]:
    """Return the table of errors, in per cent."""
    robust = {} if outcomes is None else {"robust": 100 * outcomes.isin([WRONG, ATTACKED]).mean()}
    if case.test.y is None:
        return {"predictions changed by attack": robust["robust"]} if robust else {}

    def clean(part: Samples) -> float:
        assert part.y is not None
        classifier, x = prepare(subject.model, part.x, threshold=case.options.threshold)
        return 100 * float((classifier.labels(x).cpu() != part.y).double().mean())

    test, train = {"clean": clean(case.test)} | robust, {}
    if case.train:
        train["clean"], given = clean(case.train), (subject.model, case.train.x, case.train.y)
        if case.threat:
            train["robust"] = 100 * robust_error(*given, seconds=clock.share(0.3), **case.threat)
    table = {f"{kind} test error": error for kind, error in test.items()}
    table |= {f"{kind} training error": error for kind, error in train.items()}
    return table | {f"{kind} gap": test[kind] - train[kind] for kind in train}


def _attacked_margin(case: Case, subject: Subject, part: Samples) -> float:
    classifier, x = prepare(subject.model, part.x, threshold=case.options.threshold)
    if not (threat := case.threat) or gradients_for(classifier, x).masked:
        return math.nan
    y = classifier.labels(x) if part.y is None else checked_labels(part.y, x, classifier.classes)
    attacked = pgd(subject.model, x, y, step_size=threat["epsilon"] / 4, steps=20, **threat)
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
    return (
        f"Warning: the accuracy of {findings.name} is {findings.accuracy:.1%}, near chance "
        f"({chance:.1%}). The data may be scaled or ordered differently than in training: check "
        "--scale, --mean, --std, --layout and --classes, and that the weights are the trained ones."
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
        table = table.join(moves.add_prefix("move of "))
    if case.test.files:
        table.insert(1, "file", case.test.files)
    return table.assign(model=findings.name)


def write_samples(case: Case, findings: Sequence[Findings]) -> None:
    """Write every model's `sample_table` to samples.csv."""
    table = pd.concat(sample_table(case, each) for each in findings)
    write_csv(case.out_dir / "samples.csv", table)
