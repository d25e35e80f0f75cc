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

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the notebooks inside the package, and a checkout has them beside it.
NOTEBOOKS = (_PACKAGE if (_PACKAGE / "notebooks").exists() else _PACKAGE.parent) / "notebooks"


class NotebookFailed(RuntimeError):
    pass


def notebook_path(step: str) -> Path:
    return next(NOTEBOOKS.glob(f"{step}*.ipynb"))


def execute(
    source: Path,
    target: Path,
    parameters: dict[str, Any],
    environment: Mapping[str, str],
    files: Path | None = None,
) -> None:
    """Run one notebook. However it ends, `target` keeps the cells that did run.

    Its figures and tables go to the folder `files`.
    """
    if files:
        environment = {**environment, exports.FOLDER: str(files)}
    for name in ("papermill", "asyncio"):  # for good, since asyncio may log as late as at exit
        logging.getLogger(name).addFilter(_is_news)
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
    say(f"finished {source.name} in {time.monotonic() - started:.0f} s")


def _is_news(record: logging.LogRecord) -> bool:
    """`execute` reports a dead kernel itself, and the notebook checks its own parameters."""
    return not any(text in record.getMessage() for text in ("Kernel died", "unknown parameter"))


@contextmanager
def _own_kernel(environment: Mapping[str, str]) -> Iterator[None]:
    """Put this Python first under the name python3, ahead of any that the user has installed."""
    launch = [sys.executable, "-Xfrozen_modules=off", "-m", "ipykernel_launcher"]
    launch += ["--IPKernelApp.log_level=CRITICAL"]  # on Ctrl-C it would log its closed sockets
    # Colab configures every kernel with a class and extensions that work only in its own.
    launch += ["--IPKernelApp.kernel_class=ipykernel.ipkernel.IPythonKernel"]
    launch += ["--InteractiveShellApp.reraise_ipython_extension_failures=False"]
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
