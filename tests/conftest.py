import os
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from tests.support import hosts as test_hosts
from tests.support import store
from tests.support.store import bucket, faulty_bucket, s3_port  # noqa: F401

_ROOT = Path(__file__).resolve().parent.parent

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    OPENAI_AGENTS_DISABLE_TRACING="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_PROGRESS_BARS="1",
    GLOO_SOCKET_IFNAME="lo",
    TOKENIZERS_PARALLELISM="false",
    WANDB_MODE="offline",
    WANDB_ERROR_REPORTING="false",
)
os.environ.update(store.environment(port=9))  # a store that lacks credentials would ask a cloud's metadata address
os.environ.pop("SHARDWISE_SECRET", None)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=100, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_configure(config):
    """Only `pytest tests/gpu` sees GPUs. The other tests fork their workers, and some need many ranks."""
    chosen = [Path(config.invocation_params.dir, each.partition("::")[0]).resolve() for each in config.args]
    if not all(path.is_relative_to(_ROOT / "tests" / "gpu") for path in chosen):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `one_in(n)`, `make test` runs one of every n cases. Its place shifts, to miss no column."""
    seen = Counter()
    for item in items:
        if marker := item.get_closest_marker("one_in"):
            row, column = divmod(seen[item.function], marker.args[0])
            seen[item.function] += 1
            if column != row % marker.args[0]:
                item.add_marker(pytest.mark.all_pairs)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A skipped test proves nothing, so CI counts it as failed."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def hosts():
    try:
        network = test_hosts.Network(4)
    except test_hosts.NotPermittedError as error:
        pytest.skip(f"hosts are network namespaces, which this user cannot make: {error}")
    with network:
        yield network.hosts


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a tiny random-weight model of an architecture."""
    from tests.support import models

    root = tmp_path_factory.mktemp("models")

    def folder(architecture="llama", **changes):
        path = root / "-".join([architecture, *(f"{key}{value}" for key, value in changes.items())])
        if not path.exists() and architecture in models.WITH_VISION:
            models.WITH_VISION[architecture](path)
        elif not path.exists():
            models.save_tiny(architecture, path, **changes)
        return path

    return folder


@pytest.fixture
def runs(tmp_path, tiny):
    from tests.support.runs import Runs

    return Runs(tmp_path, tiny())
