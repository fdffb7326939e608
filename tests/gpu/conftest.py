"""The tests for a machine with a GPU: `python -m pytest tests/gpu`. With none, they rehearse on the CPU.

They need no network, no weights and no installed package.
"""

import os
from pathlib import Path

import pytest
import torch

from tests.support import processes

_ROOT = Path(__file__).resolve().parents[2]

os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(_ROOT / "src"), str(_ROOT), os.environ.get("PYTHONPATH")]))
processes.start_fresh_interpreters()


@pytest.fixture(scope="session", autouse=True)
def _print_results_as_they_come(pytestconfig):
    """Time on a GPU is short, and a run that is cut off must still have told what it found."""
    terminal = pytestconfig.pluginmanager.get_plugin("terminalreporter")

    class Printer:
        @pytest.hookimpl(trylast=True)
        def pytest_runtest_logreport(self, report):
            if report.when == "call" or report.failed:
                terminal.write_line(f" {report.outcome} in {report.duration:.1f} s: {report.nodeid}")
                if report.failed:
                    terminal.write_line(report.longreprtext)
                terminal.flush()

    pytestconfig.pluginmanager.register(Printer())


def pytest_terminal_summary(terminalreporter):
    where = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU, as a rehearsal"
    terminalreporter.write_line(f"with torch {torch.__version__}, on {where}")
