"""`checkpoint.url`, with the run's side played by hand: what is kept there, and who may write."""

import json
from contextlib import ExitStack

import pytest
import torch

from shardwise import CheckpointError, InputError, RunError, restore, save
from shardwise.config.sections import CheckpointSettings
from shardwise.journal.checkpoints import fetch_run_folder, has_checkpoints, of_run, open_checkpoints
from shardwise.journal.folder import METRICS, ORIGIN, RunFolder
from shardwise.weights.store import Store


class Start:
    """One start of a run, in the order in which a run does things."""

    def __init__(self, run_dir, url, data="a", keep=2):
        self.settings = CheckpointSettings(url=url, keep=keep)
        fetch_run_folder(self.settings, run_dir)
        self.folder = RunFolder(run_dir)
        try:
            self.folder.write(ORIGIN, json.dumps({"fingerprints": {"data": data}, "dir": str(run_dir)}))
            if not has_checkpoints(self.settings, run_dir):
                self.folder.write("model/config.json", data)
                self.folder.rewind(0)
            self.checkpoints = open_checkpoints(self.folder, self.settings)
        except BaseException:
            self.stop()
            raise

    def begin_save(self, step):
        self.folder.append(METRICS, {"step": step, "by": self.folder.path.name})
        self.folder.write_lines(f"samples/step-{step}.jsonl", [{}])
        self.checkpoints.before_save(step)

    def finish_save(self, step):
        save(self.checkpoints.path(step), state={"w": torch.full((3,), step)})

    def steps(self, *steps, best=None):
        for step in steps:
            self.begin_save(step)
            self.finish_save(step)
            self.checkpoints.prune(best)
        return self

    def stop(self):
        self.folder.lock.release()


@pytest.fixture
def start(tmp_path):
    def start(name, url, **settings):
        started = Start(tmp_path / name, url, **settings)
        stack.callback(started.stop)
        return started

    with ExitStack() as stack:
        yield start


@pytest.fixture(params=["s3", "file"])
def url(request, tmp_path):
    return request.getfixturevalue("bucket").url if request.param == "s3" else f"file://{tmp_path}/store"


def writers(url):
    return [(line["step"], line["by"]) for line in map(json.loads, Store(url).read(METRICS).splitlines())]


def test_an_empty_folder_gets_all_but_the_samples(start, url, tmp_path):
    first = start("first", url)
    first.folder.write("private.txt", "the user's own")
    first.begin_save(1)
    Store(url).write("checkpoints/step-1/rank-00000-killed.safetensors", b"part of a save")
    first.steps(2, 3, 4, 5, best=2).folder.write("report.html", "after the last save")
    first.checkpoints.close()
    assert Store(url).children("checkpoints").folders == ["step-2", "step-4", "step-5"]
    assert list(of_run(first.folder.path)) == [2, 4, 5] and not (tmp_path / "first/checkpoints").exists()

    second = start("second", url)
    assert second.checkpoints.existing() == {step: f"{url}/checkpoints/step-{step}" for step in (2, 4, 5)}
    names = {str(path.relative_to(tmp_path / "second")) for path in (tmp_path / "second").rglob("[!.]*")}
    assert names == {ORIGIN, METRICS, "validation.jsonl", "report.html", "model", "model/config.json"}
    assert second.folder.lines(METRICS) == first.folder.lines(METRICS)


def test_the_model_is_sent_once_and_a_stale_folder_catches_up(start, faulty_bucket):
    url = faulty_bucket.url
    start("first", url).steps(1, 2).stop()
    start("second", url).steps(3)
    start("first", url).steps(4)
    assert writers(url) == [(1, "first"), (2, "first"), (3, "second"), (4, "first")]
    assert sum(seen.method == "PUT" and "/model/" in seen.path for seen in faulty_bucket.proxy.seen) == 1


def test_a_start_that_is_taken_over_stops_and_its_late_save_does_not_count(start, url):
    first = start("first", url).steps(1)
    first.begin_save(5)
    second = start("second", url, keep=1)
    first.finish_save(5)
    for action in (lambda: first.checkpoints.prune(None), lambda: first.begin_save(6)):
        with pytest.raises(RunError, match=r"a later start, on .*, has taken it over"):
            action()
    assert list(second.checkpoints.existing()) == [1]
    second.folder.rewind(1)
    second.steps(2)
    first.checkpoints.close()
    assert list(of_run(second.folder.path)) == [2]
    assert writers(url) == [(1, "first"), (2, "second")]


def test_a_write_that_is_held_up_cannot_replace_a_later_starts(start, faulty_bucket):
    first = start("first", faulty_bucket.url).steps(1)
    faulty_bucket.proxy.inject(lambda: start("second", faulty_bucket.url).steps(2), f"PUT .*{METRICS}", times=1)
    with pytest.raises(RunError, match="taken it over"):
        first.begin_save(2)
    assert writers(faulty_bucket.url) == [(1, "first"), (2, "second")]


def test_another_run_is_refused_and_the_first_goes_on(start, url):
    first = start("first", url)
    with pytest.raises(InputError, match="belongs to a run with another model or other data"):
        start("other-data", url, data="b")
    first.steps(1)
    start("elsewhere", f"{url}-2").steps(1).stop()
    with pytest.raises(InputError, match="holds another run than"):
        start("elsewhere", url)
    first.steps(2)
    assert writers(url) == [(1, "first"), (2, "first")]


def test_a_run_that_saved_nothing_may_start_again_with_other_inputs(start, url):
    first = start("run", url)
    first.folder.write("model/template.jinja", "of the first model")
    first.begin_save(1)
    first.stop()
    (first.folder.path / "model/template.jinja").unlink()
    start("run", url, data="b").steps(1)
    assert (Store(url).objects("model").keys(), Store(url).read("model/config.json")) == ({"config.json"}, b"b")


def test_a_url_that_holds_something_else_is_refused(start, bucket, tmp_path):
    Store(bucket.url).write("model/weights.bin", b"theirs")
    with pytest.raises(InputError, match="is not a run's, and a run would overwrite its model"):
        start("run", bucket.url)
    with pytest.raises(InputError, match=r"names run\.dir itself"):
        start("run", f"file://{tmp_path}/run/")


def test_a_run_that_gains_a_url_goes_on_from_its_disk(start, bucket, tmp_path):
    start("run", None).steps(1, 2).stop()
    again = start("run", bucket.url)
    assert list(again.checkpoints.existing()) == [1, 2]
    assert list(again.steps(3).checkpoints.existing().values()) == [
        f"{tmp_path}/run/checkpoints/step-2",
        f"{bucket.url}/checkpoints/step-3",
    ]


@pytest.mark.parametrize("ending", [None, "-typo", "/"])
def test_a_run_that_loses_its_url_says_so(start, bucket, caplog, ending):
    start("run", bucket.url).steps(1).stop()
    start("run", ending and bucket.url + ending)
    assert (f"at {bucket.url} are not used" in caplog.text) == (ending != "/")


def test_a_damaged_checkpoint_is_kept_where_no_resume_tries_it(start, url):
    run = start("run", url).steps(1, 2)
    assert run.checkpoints.set_aside(2) == f"{url}/checkpoints/damaged-step-2"
    assert list(run.checkpoints.existing()) == [1]
    assert run.steps(2).checkpoints.set_aside(2) == f"{url}/checkpoints/damaged-step-2-again"
    restore(f"{url}/checkpoints/damaged-step-2", state=(state := {"w": torch.zeros(3, dtype=torch.int64)}))
    assert state["w"].tolist() == [2, 2, 2]


@pytest.mark.parametrize("request_", ["GET .*checkpoints", "GET .*model/config", "GET .*metrics"])
def test_a_store_that_fails_is_not_taken_for_an_empty_one(start, faulty_bucket, request_):
    start("first", faulty_bucket.url).steps(1)
    faulty_bucket.proxy.inject("expired", request_)
    with pytest.raises(CheckpointError, match="ExpiredToken"):
        start("second", faulty_bucket.url)
    faulty_bucket.proxy.heal()
    second = start("second", faulty_bucket.url)
    assert (list(second.checkpoints.existing()), len(second.folder.lines(METRICS))) == ([1], 1)
    assert (second.folder.path / "model/config.json").read_text() == "a"
