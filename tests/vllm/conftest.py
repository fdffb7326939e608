"""These run under `.venv-vllm`, and in a network namespace with no route out."""

import os

import pytest

os.environ.update(VLLM_NO_USAGE_STATS="1", VLLM_HOST_IP="127.0.0.1", VLLM_CPU_OMP_THREADS_BIND="nobind")


@pytest.fixture
def host(hosts):
    return hosts[0]
