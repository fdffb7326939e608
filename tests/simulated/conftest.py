import shutil

import pytest

from tests.simulated import accelerator


@pytest.fixture(scope="session", autouse=True)
def _compiled():
    if not shutil.which("g++"):
        pytest.skip("the simulated accelerator is compiled with g++")
    accelerator.build()
