"""A notebook's way to the store, the result tables and the record of its claims."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from stablib.display import plots
from stablib.engine.files import read_json, write_json
from stablib.experiments.dispatch import device_of, perform_all
from stablib.experiments.fingerprint import fingerprint
from stablib.experiments.intervals import UNDEFINED, Interval, seed_interval, verdict_of
from stablib.experiments.jobs import Job, Measurement, machine
from stablib.experiments.settings import Settings, overridden
from stablib.experiments.store import chosen_folder, open_store, run_key
from stablib.experiments.workers import choose_device, shared_workers
from stablib.lab import claims, parameters, rows, tables
from stablib.lab.datasets import check_size, facts_of, own_part
from stablib.lab.sweep import Sweep
from stablib.training.optim import has_bfloat16
from stablib.training.runs import Run, VGGRun

DRAFT = "STABLIB_DRAFT"  # the folder of the report that `stablib run` is making
_IS_USUAL: dict[str, bool] = {}
_OF_A_CHECK = {"supported": "agrees", "contradicted": "disagrees"}


@dataclass(frozen=True)
class Lab:
    """What `open_lab` returns. It trains, measures and records for one notebook."""

    notebook: str
    settings: Settings
    paper: str = ""

    @property
    def data_dir(self) -> Path:
        return chosen_folder(self.settings.data_dir, "STABLIB_DATA", "data")

    @property
    def out_dir(self) -> Path:
        default = "reports/quick" if self.settings.rehearsal else "reports/local"
        return chosen_folder(self.settings.out_dir, "STABLIB_OUT", default)

    @property
    def local_device(self) -> torch.device:
        """For work that a notebook does itself, and does not send to a cluster."""
        device = device_of(self.settings)
        on_cluster = self.settings.executor == "slurm" and device.type == "cuda"
        return choose_device("auto") if on_cluster else device

    @property
    def settings_file(self) -> Path:
        return self.out_dir / "settings" / f"{self.notebook}.json"

    @property
    def hardware(self) -> str:
        """The machine that ran this notebook, or that made the tables which it redraws."""
        return (read_json(self.settings_file) or {}).get("hardware", "an unknown machine")

    def measure(
        self,
        name: str,
        runs: Iterable[Run],
        function: Callable[..., Any],
        *,
        labels: Sequence[str] = (),
        over_epochs: bool = False,
        **settings: Any,
    ) -> pd.DataFrame:
        """Tabulate `function(model, data, **settings)` over the runs, and train what is missing.

        Args:
            labels: further fields of the runs, to become columns.
            over_epochs: measure each of a run's `snapshots`, and not its final weights.
            settings: one that differs between runs is given as a function of the run.
        """

        def source(run: Run) -> Measurement:
            own = {key: value(run) if callable(value) else value for key, value in settings.items()}
            return Measurement(function, own, over_epochs)

        return self._filled(name, {run: source(run) for run in runs}, labels)

    def histories(self, name: str, runs: Iterable[Run]) -> pd.DataFrame:
        """Tabulate the loss of each run, and an MLP's training accuracy, at each epoch."""
        return self._filled(name, dict.fromkeys(runs, rows.history))

    def norm_curves(self, name: str, runs: Iterable[Run]) -> pd.DataFrame:
        """Tabulate the folded norm of each layer of a VGG, at about 25 epochs."""
        return self._filled(name, dict.fromkeys(runs, rows.norm_curves))

    def model(self, run: Run) -> torch.nn.Module:
        """Return a run's trained network, from the store if it is there."""
        store = open_store(self.settings.store_dir)
        job = Job(self._as_trained(run), store, self.data_dir, given=own_part(run))
        perform_all([job], self.settings)
        return job.entry.model(job.run)

    def read(self, name: str) -> pd.DataFrame:
        """Return another notebook's table: this report's if it has one, and else the published."""
        own, published = (
            each / "tables" / f"{name}.csv" for each in (self.out_dir, tables.PUBLISHED)
        )
        if not own.exists() and (self.settings.redraw or not published.exists()):
            return self._blank(name)
        path = own if own.exists() else published
        is_published = published.exists() and path.read_bytes() == published.read_bytes()
        where = "the published tables" if is_published else "this report's tables"
        plots.origin(f"{name}: read from {where}.", is_published)
        return tables.finished(tables.read_table(path), name)

    def table(
        self, name: str, make: Callable[[], pd.DataFrame], published: bool = False
    ) -> pd.DataFrame:
        """Save the table that `make` returns. With `published`, read the published one instead."""
        path = self.out_dir / "tables" / f"{name}.csv"
        if self.settings.redraw and path.exists():
            return self.read(name)
        is_read = published and not self.settings.retrain
        table = tables.read_table(tables.PUBLISHED / "tables" / path.name) if is_read else make()
        if not self.settings.redraw:
            tables.write_table(path, table)
        plots.origin(f"{name}: {'read from the published tables' if is_read else 'computed here'}.")
        return tables.finished(table, name)

    def scale(self, table: pd.DataFrame, averaged: bool = False) -> str:
        """Return the data, sizes and seeds behind a table, for the caption of its figure.

        `averaged` adds that a curve is a mean with its deviation, if there are several seeds.
        """
        means = "; mean ± deviation over seeds" * (averaged and table["seed"].nunique() > 1)
        return tables.describe_scale(table) + means + "; a rehearsal" * self.settings.rehearsal

    def claim(
        self,
        text: str,
        effects: pd.Series | Interval,
        runs: claims.Runs = None,
        *,
        source: str = "",
        effect: str = "",
        unit: str = "",
        primary: int = 0,
        level: float | None = None,
        requires: str = "",
        reason: str = "",
        verdict: str = "",
    ) -> None:
        """Judge a claim by its interval, show the verdict, and record it for the report.

        Args:
            effects: one for each seed, positive if the claim holds; or (effect, low, high).
            runs: the rows behind them, which give the claim its data set and scale. For other
                models, a dict of `dataset`, `architecture`, `scale` and `table`.
            source: where the paper says so. Without it the claim is a check of ours.
            unit: "growth" for 100 ln of a factor per doubling, or "ratio" for log₁₀ of a ratio.
            primary: how many primary claims share this one's 5% chance of error.
            level: of the interval, if it does not follow from that.
            requires: what the runs had to meet.
            reason: why these runs cannot test it, if they cannot.
            verdict: in place of the one that follows from the sign of the interval.
        """
        level = level or 1 - 0.05 / max(primary, 1)
        interval = seed_interval(effects, level) if isinstance(effects, pd.Series) else effects
        reason = reason or claims.obstacle(effects, runs, requires)
        reason = "this is a rehearsal at toy scale" if self.settings.rehearsal else reason
        ours, low, high = UNDEFINED if reason else interval
        verdict = "not tested" if reason else verdict or verdict_of(low, high)
        record = claims.described(runs) | {
            "paper": self.paper,
            "claim": text,
            "paper_value": source or "Not claimed",
            "effect": effect,
            "role": "check" if not source else "primary" if primary else "exploratory",
            "level": level,
            "requires": requires,
            "reason": reason,
            "verdict": verdict if source else _OF_A_CHECK.get(verdict, verdict),
            "unit": claims.UNITS[unit],
            "stated": claims.stated((ours, low, high), unit),
        }
        ends = {"ours": ours, "low": low, "high": high}  # a notebook is JSON, which has no NaN
        plots.verdict(record | {k: v if math.isfinite(v) else None for k, v in ends.items()})

    def claims(self) -> pd.DataFrame:
        """Return the claims and checks of this report, or the published ones if it has none."""
        folder = Path(os.environ.get(DRAFT, self.out_dir))
        folder = folder if (folder / "claims.csv").exists() else tables.PUBLISHED
        own, published = (claims.read_claims(each) for each in (folder, tables.PUBLISHED))
        is_same = own["stated"].tolist() == published["stated"].tolist()
        where = "the published ones" if is_same else "this report's, and not the published ones"
        plots.origin(f"These verdicts are {where}.", is_same)
        return own

    def _filled(
        self, name: str, sources: Mapping[Run, rows.Source], labels: Sequence[str] = ()
    ) -> pd.DataFrame:
        settings = self.settings
        if settings.redraw:
            return self.read(name)
        for run in sources:
            check_size(run)
        if not sources or settings.only_checks:
            return self._blank(name)
        trained = {run: self._as_trained(run) for run in sources}
        is_free = settings.mixed_precision is None
        sweep = Sweep(
            self.out_dir / "tables" / f"{name}.csv",
            {trained[run]: source for run, source in sources.items()},
            labels=[*labels, *rows.telling_apart(list(trained.values()))],
            flexible={
                v for k, v in trained.items() if is_free and not (k.mixed_precision or v.float64)
            },
            settings=replace(settings, workers=settings.workers or self._workers()),
            store=open_store(settings.store_dir, create=not settings.dry_run),
            data_dir=self.data_dir,
        )
        sweep.find()
        if settings.dry_run:
            print(sweep.outlook(), *(f"    {run}" for run in sweep.missing), sep="\n")
        else:
            sweep.fill()
            own = len(sweep.rows) - sweep.read
            parts = [f"{sweep.read} runs read from the published tables"] * bool(sweep.read)
            parts += [f"{own} runs trained and measured for this report"] * bool(own)
            plots.origin(f"{name}: {', and '.join(parts)}.", not own and not sweep.missing)
        table = sweep.table()
        for run in table.query("status == 'diverged'")["run"].unique() if len(table) else ():
            print(f"Missing from the figures: run {run}, which diverged.")
        return tables.finished(table, name) if len(table) else self._blank(name)

    def _blank(self, name: str) -> pd.DataFrame:
        """A table without rows has the published one's columns, so later cells draw nothing."""
        path = tables.PUBLISHED / "tables" / f"{name}.csv"
        return tables.read_table(path).iloc[:0] if path.exists() else pd.DataFrame()

    def _workers(self) -> int | None:
        if self.settings.executor == "slurm":
            return None
        if (device := device_of(self.settings)).type == "cpu" and self.settings.rehearsal:
            return min(4, torch.get_num_threads())  # its small networks gain little from threads
        return shared_workers(device)

    def _as_trained(self, run: Run) -> Run:
        """Return the run in the precision that it gets here. docs/running.md has the defaults."""
        settings, device = self.settings, device_of(self.settings)
        mixed, float64 = settings.mixed_precision, settings.float64 or run.float64
        if mixed is None:
            on_a_cpu = (
                isinstance(run, VGGRun) and not settings.rehearsal and settings.float64 is None
            )
            pays = len(facts_of(run.dataset).shape) == 3 if device.type == "cuda" else on_a_cpu
            mixed = (run.mixed_precision and not settings.rehearsal) or (
                pays and has_bfloat16(device)
            )
            mixed = mixed and not float64
        if settings.float64 is None:
            float64 = float64 or (settings.rehearsal and not mixed)
        if run.architecture and _builds_the_usual(run):
            run = replace(run, architecture=None)
        return replace(run, mixed_precision=mixed, float64=float64)


def _builds_the_usual(run: Run) -> bool:
    """A function in a cell that builds the recipe's own network keeps that network's results."""
    run = replace(run, seed=0, float64=False)
    if (key := run_key(run, "", 0)) not in _IS_USUAL:  # the key covers what the function reads
        _IS_USUAL[key] = _is_usual(run)
    return _IS_USUAL[key]


def _is_usual(run: Run) -> bool:
    facts = facts_of(run.dataset)
    shape = (facts.shape[0], *(max(size, run.side or 0) for size in facts.shape[1:]))
    own, usual = (r.build(shape, facts.classes) for r in (run, replace(run, architecture=None)))
    has_hooks = any(
        layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks
        for layer in own.modules()
    )
    is_frozen = not all(weight.requires_grad for weight in own.parameters())
    return not (has_hooks or is_frozen) and fingerprint(own) == fingerprint(usual)


def open_lab(notebook: str, namespace: MutableMapping[str, Any], paper: str = "") -> Lab:
    """Check the parameters among a notebook's variables, and parse those that came as text.

    `paper` is the letter that its claims are filed under.
    """
    given = parameters.injected(namespace)
    lab = Lab(notebook, overridden(Settings(), namespace), paper)
    stored = read_json(lab.settings_file) or {}
    if lab.settings.redraw:  # the tables decide. A record with a `grid` is of format 1
        given = stored.get("parameters") or {
            k: v for k, v in stored.get("grid", {}).items() if k == "epsilon"
        }
        is_toy = stored.get("rehearsal", stored.get("profile") == "quick")
        lab = replace(
            lab, settings=replace(lab.settings, rehearsal=is_toy, out_dir=str(lab.out_dir))
        )
    elif not lab.settings.dry_run:
        is_cluster = lab.settings.executor == "slurm"
        hardware = "a Slurm cluster" if is_cluster else machine(device_of(lab.settings))
        stored |= {"parameters": given, "rehearsal": lab.settings.rehearsal, "hardware": hardware}
        write_json(lab.settings_file, stored | {"torch": str(torch.__version__)})
    namespace.update(given)
    if (given or lab.settings.rehearsal) and not lab.settings.dry_run:
        plots.origin("These are not the published values, so no conclusion is drawn.", False)
    return lab
