"""Makes every `pytest --nbval` run start from an empty store and check its outputs."""

import os
import tempfile

import pytest
from nbval.plugin import IPyNbCell
from output_check import differences, visible


def pytest_configure(config):
    if config.getoption("nbval_lax"):
        raise pytest.UsageError("--nbval-lax checks no outputs here; use --nbval")
    if config.getoption("nbval"):
        scratch = tempfile.TemporaryDirectory()
        config.add_cleanup(scratch.cleanup)
        os.environ["STABLIB_STORE"] = f"{scratch.name}/store"
        os.environ["STABLIB_OUT"] = f"{scratch.name}/out"
        os.environ["STABLIB_DEVICE"] = "cpu"  # where the committed outputs were made
        IPyNbCell.compare_outputs = compare_outputs


def pytest_collection_modifyitems(items):
    for item in items:
        if isinstance(item, IPyNbCell) and item.cell.execution_count is None:
            raise pytest.UsageError(f"{item.nodeid} was never run, so nbval would not check it")


def compare_outputs(self, test, ref, skip_compare=None):
    self.comparison_traceback = differences(visible(ref), visible(test))
    return not self.comparison_traceback
