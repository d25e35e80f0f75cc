"""The `stablib` command. Heavy imports wait until a subcommand needs them."""

import argparse
import io
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from stablib.experiments.store import open_store


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a redirected console on Windows has no ≤
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(_parser().parse_args(arguments))
    command = options.pop("command")
    try:
        print(command({name: value for name, value in options.items() if value is not None}))
    except (ValueError, RuntimeError, OSError) as error:
        print(f"stablib: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        sequel = (
            "no report was left half written" if command is _audit else "the same command resumes"
        )
        print(f"stablib: interrupted; {sequel}", file=sys.stderr)
        return 130
    return 0


def _run(options: dict[str, Any]) -> str:
    from stablib.report import runner

    steps, profile = options.pop("steps"), options.pop("profile")
    plan = runner.plan(steps, dict(options.pop("parameters")) | options, profile)
    return runner.dry_run(plan) if "dry_run" in options else f"The report is {runner.run(plan)}"


def _report(options: dict[str, Any]) -> str:
    from stablib.report import runner

    plan = runner.plan([], {"out_dir": options.get("folder"), "redraw": True})
    return f"The report is {runner.run(runner.Plan({}, plan.shared, plan.out))}"


def _runs(options: dict[str, Any]) -> str:
    from stablib.report.listing import stored_runs

    return stored_runs(open_store(options.get("store_dir"), create=False))


def _check(options: dict[str, Any]) -> str:
    from stablib.report.checkup import checkup

    for line in checkup(options.get("device", "auto")):
        print(line, flush=True)
    return "\nEvery check passed."


def _audit(options: dict[str, Any]) -> str:
    from stablib.tools.audit.command import run_audit

    return f"The report is {run_audit(Path(options.pop('out_dir')), options)}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "stablib", description="Measure the robustness of classifiers."
    )
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(function: Any, summary: str) -> Any:
        sub = commands.add_parser(function.__name__.strip("_"), help=summary, description=summary)
        sub.set_defaults(command=function)
        return sub.add_argument

    run = command(_run, "Run the notebooks and write the report.")
    run("steps", nargs="*", metavar="NN", help="numbers, benchmark, or your own notebook's file")
    run("--profile", choices=["quick", "cpu", "paper"], default="cpu",
        help="a rehearsal, the published study (the default), or the papers' scale")  # fmt: skip
    run("--out", dest="out_dir", metavar="DIR", help="default: reports/local, or reports/PROFILE")
    run("--workers", metavar="N", help="runs in training at once (default: up to 4 a GPU)")
    run("--executor", choices=["local", "slurm"], help="where runs are trained (default: local)")
    flag = {"action": "store_const", "const": True}
    run("--dry-run", **flag, help="list the missing runs and estimate their time")
    run("--redraw", **flag, help="use the tables in --out; train nothing")
    run("--retrain", **flag, help="train the published runs again, in place of reading their rows")
    run("-p", dest="parameters", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"),
        help="set a notebook parameter")  # fmt: skip

    report = command(_report, "Write a report's pages again, from its notebooks as they are.")
    report("folder", nargs="?", metavar="DIR", help="default: reports/local")

    runs = command(_runs, "List the run store.")

    check = command(_check, "Test this machine in about a minute.")

    audit = command(_audit, "Measure your own model on your own data.")
    audit("--model", required=True, help="FILE.py:NAME, MODULE:NAME, .pt2, .onnx or run:KEY")
    audit("--weights", nargs="+", action="extend", metavar="FILE", help="several are compared")
    audit("--data", required=True, help="arrays, a table, a folder of images, or a data set's name")
    audit("--train-data", metavar="DATA", help="adds the gaps between training and test error")
    audit("--out", dest="out_dir", required=True, metavar="DIR")
    audit("--limit", metavar="N", help="samples to measure, drawn at random (default: 1000)")
    audit("--box", nargs="+", metavar="BOUND", help="LOW HIGH, or none (default: 0 1 for images)")
    audit("--mean", nargs="+", help="per channel: subtracted before the model")
    audit("--std", nargs="+", help="per channel: divided by before the model")
    audit("--epsilon", help="the attack radius, such as 0.1 or 8/255 (default for images: 8/255)")
    audit("--threshold", help="a single output above it is class 1 (default: 0, or 0.5)")
    audit("--norm", choices=["linf", "l2"], help="the norm of epsilon (default: linf)")
    audit("--effort", choices=["low", "default", "high"], help="of the boundary search")
    audit("--seconds", help="the time to spend on measuring each model")
    audit("--scale", nargs="+", help="each column's unit, as std or NAME=UNIT ...; or one number "
          "to divide the values by, 1 to keep them (default: 255 for 8-bit images)")  # fmt: skip
    audit("--layout", choices=["nchw", "nhwc"], help="the order of the data's image axes")
    audit("--shape", nargs="+", help="the shape of one sample, as the model takes it")
    audit("--resize", metavar="SIDE", help="resize and centre-crop the images of a folder")
    audit("--keys", nargs="+", metavar="KEY", help="the arrays of inputs and labels in the file")
    audit("--label-column", metavar="NAME", help="in a CSV; none if there are no labels")
    audit(
        "--ignore-columns", nargs="+", metavar="NAME", help="columns that are no features, or none"
    )
    audit("--decimal", choices=[".", ","], help="in a CSV: the decimal mark")
    audit("--header", choices=["yes", "no"], help="in a table: whether its first line is names")
    audit("--encoding", help="of a CSV, such as cp1250 or utf-16 (default: UTF-8)")
    audit("--background", choices=["white", "black"], help="behind transparent images")
    audit("--weights-key", metavar="KEY", help="where a checkpoint holds several sets of weights")
    audit("--no-labels", action="store_const", const=True, help="ignore the data's labels")
    audit(
        "--classes", nargs="+", metavar="NAME", help="class names in the model's order, or a file"
    )

    for add in (run, audit, check):
        add("--device", help="auto, cpu, cuda or cuda:N (default: auto)")
    for add in (run, audit):
        add("--data-dir", metavar="DIR", help="where data sets are kept (default: data)")
    for add in (run, runs, audit):
        add("--store", dest="store_dir", metavar="DIR", help="the run store (default: runs)")
    return parser
