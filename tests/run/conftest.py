import pytest

from tests.support.runs import Runs


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, tiny):
    """Gives the metrics and the final tensors of a run with these settings."""
    runs, done = Runs(tmp_path_factory.mktemp("undisturbed"), tiny()), {}

    def result(*settings):
        if settings not in done:
            runs.train(name := str(len(done)), *settings)
            done[settings] = runs.results(name), runs.tensors(name)
        return done[settings]

    return result
