"""One notebook, run headlessly with papermill in this environment's Python."""

import json
import logging
import os
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import nbformat
import papermill
from nbclient.exceptions import DeadKernelError

from stablib.display import exports
from stablib.display.notebooks import tidied
from stablib.engine.files import write_atomically
from stablib.engine.progress import say


class NotebookFailed(RuntimeError):
    pass


def notebook_path(step: str) -> Path:
    """A wheel carries the notebooks inside the package; a checkout has them beside it."""
    package = Path(__file__).parents[1]
    folder = (
        package / "notebooks" if (package / "notebooks").exists() else package.parent / "notebooks"
    )
    return next(folder.glob(f"{step}*.ipynb"))


def execute(
    source: Path,
    target: Path,
    parameters: dict[str, Any],
    environment: Mapping[str, str],
    files: Path | None = None,
) -> None:
    """Run one notebook. However it ends, `target` keeps the cells that did run.

    Its figures and tables replace those that its last run left in the folder `files`.
    """
    if files:
        listing = files / exports.UNDER_WAY
        for name in _exported_by(target) + (
            listing.read_text().split() if listing.exists() else []
        ):
            (files / Path(name).name).unlink(missing_ok=True)
        environment = {**environment, exports.FOLDER: str(files)}
    for name in ("papermill", "asyncio"):  # for good, since asyncio may log as late as at exit
        logging.getLogger(name).addFilter(_is_not_about_a_dead_kernel)
    say(f"running {source.name}")
    started = time.monotonic()
    try:
        with _own_kernel(environment):
            # papermill reads its paths as templates
            paths = (str(path).replace("{", "{{").replace("}", "}}") for path in (source, target))
            papermill.execute_notebook(
                *paths, parameters, kernel_name="python3", progress_bar=False
            )
    except papermill.PapermillExecutionError as error:
        raise NotebookFailed(
            f"{source.name} failed in cell [{error.exec_count}], which begins "
            f"`{error.source.splitlines()[0]}`:\n{error.ename}: {error.evalue}\n"
            f"The partial notebook is {target}"
        ) from None
    except DeadKernelError:
        raise NotebookFailed(
            f"the kernel of {source.name} was interrupted, or ran out of memory. The partial "
            f"notebook is {target}; the same command resumes from the store."
        ) from None
    notebook = tidied(nbformat.read(target, as_version=4))
    write_atomically(target, (nbformat.writes(notebook) + "\n").encode())
    if files:
        (files / exports.UNDER_WAY).unlink(missing_ok=True)
    say(f"finished {source.name} in {time.monotonic() - started:.0f} s")


def _is_not_about_a_dead_kernel(record: logging.LogRecord) -> bool:
    """`execute` reports that itself. After Ctrl-C, nbclient may take its own shutdown for one."""
    return "Kernel died" not in record.getMessage()


def _exported_by(notebook: Path) -> list[str]:
    """Only these are deleted, since the folder may hold a user's files too."""
    try:
        cells = nbformat.read(notebook, as_version=4).cells
    except (OSError, ValueError):
        return []
    outputs = (output for cell in cells for output in cell.get("outputs", []))
    return [f for each in outputs if (f := each.get("metadata", {}).get("stablib", {}).get("file"))]


@contextmanager
def _own_kernel(environment: Mapping[str, str]) -> Iterator[None]:
    """Put this Python first under the name python3, ahead of any that the user has installed."""
    launch = [sys.executable, "-Xfrozen_modules=off", "-m", "ipykernel_launcher"]
    launch += ["--IPKernelApp.log_level=CRITICAL"]  # on Ctrl-C it would log its closed sockets
    launch += ["-f", "{connection_file}"]
    spec = {"argv": launch, "language": "python", "display_name": "Python 3"}
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        write_atomically(Path(folder, "kernels/python3/kernel.json"), json.dumps(spec).encode())
        os.environ.update(environment, JUPYTER_PATH=folder)
        try:
            yield
        finally:
            os.environ.clear()
            os.environ.update(before)
