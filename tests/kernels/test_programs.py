"""Our Triton kernels, run by Triton's interpreter and compiled for an H100. This environment is the one with Triton."""

import os
import subprocess
import sys

import pytest


@pytest.mark.parametrize(("part", "interpret"), [("interpret", "1"), ("compile", "0")])
def test_the_kernels(part, interpret, tmp_path):
    """In a process of its own, as Triton reads its mode when it is imported."""
    environment = os.environ | {"TRITON_INTERPRET": interpret, "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-m", "tests.support.triton_checks", part], env=environment, check=True)
