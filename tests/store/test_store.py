import json
import multiprocessing
import os
from urllib.parse import unquote

import numpy as np
import pytest

from shardwise.errors import InputError, MissingObjectError, StoreError, TruncatedObjectError
from shardwise.weights.store import LEAST_PART_BYTES, Store, check_url
from tests.support.store import SECRET

DATA = np.random.default_rng(0).bytes(11 << 20)


@pytest.fixture(params=["s3", "file"])
def store(request, tmp_path):
    url = request.getfixturevalue("bucket").url if request.param == "s3" else f"file://{tmp_path}"
    return Store(f"{url}/a b+é%20/")


def chunks(size=700_001):
    return (np.frombuffer(DATA, np.uint8)[start : start + size] for start in range(0, len(DATA), size))


def test_parts_of_any_length_make_one_object_whose_ranges_are_read_into_given_memory(store):
    store.write_parts("big", chunks(), LEAST_PART_BYTES)
    store.make_durable("big")
    memory = np.zeros(3_000_001, np.uint8)
    store.read_into("big", 4_000_003, memory)
    assert memory.tobytes() == DATA[4_000_003:7_000_004]
    assert (store.counts.requests, store.counts.bytes_written, store.counts.bytes_read) == (6, len(DATA), len(memory))
    for start in (len(DATA) - 5, len(DATA) + 5):
        with pytest.raises(TruncatedObjectError, match="big is truncated"):
            store.read_into("big", start, bytearray(10))
    with pytest.raises(MissingObjectError, match="absent is missing"):
        store.read("absent")


def test_a_failure_of_the_chunks_is_raised_as_it_is_and_leaves_no_object(store):
    def failing():
        yield from chunks()
        raise ValueError("ours")

    with pytest.raises(ValueError, match=r"^ours$"):
        store.write_parts("big", failing(), LEAST_PART_BYTES)
    assert store.objects() == {}


def test_listing_and_deleting_keep_to_their_folder(store):
    for name in ("v/1/a", "v/1/b", "v/10/a", "v/top"):
        store.write_parts(name, [b"x", b"yz"])
    assert store.objects("v/1") == {"a": 3, "b": 3}
    assert store.children("v") == ({"top": 3}, ["1", "10"])
    assert store.children("absent") == ({}, [])
    store.delete_folder("v/1")
    store.delete(["absent", "v/top"])
    assert store.objects() == {"v/10/a": 3}


def test_of_two_conditional_writes_only_the_first_succeeds(store):
    assert store.create("owner", b"first")
    assert not store.create("owner", b"second")
    _, revision = store.read_with_revision("owner")
    assert store.swap("owner", b"third", revision)
    assert not store.swap("owner", b"fourth", revision)
    assert (store.read("owner"), store.objects()) == (b"third", {"owner": 5})


@pytest.mark.parametrize("kind", ["503", "reset", "lost", "slow"])
def test_a_passing_fault_is_ridden_out(faulty_bucket, kind):
    store, memory = Store(faulty_bucket.url, timeout=2 if kind == "slow" else 20), bytearray(len(DATA))
    for pattern in ("PUT .*partNumber=2", "GET .*big", "PUT .*owner", "POST .*delete", "GET .*list-type"):
        if kind != "slow" or "big" in pattern:
            faulty_bucket.proxy.inject(kind, pattern, times=1, seconds=30 if kind == "slow" else 0)
    Store(faulty_bucket.url).write_parts("big", chunks(), LEAST_PART_BYTES)
    store.read_into("big", 0, memory)
    assert memory == DATA
    assert store.create("owner", b"us")
    store.delete(["big", "owner"])
    assert store.objects() == {}
    assert sum(seen.method == "GET" and "big" in seen.path for seen in faulty_bucket.proxy.seen) == 2


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("503", "503 Service Unavailable: SlowDown"), ("expired", "ExpiredToken"), ("slow", "Timed"), ("lost", "reset")],
)
def test_a_lasting_fault_ends_in_an_error_with_the_object_and_the_cause(faulty_bucket, kind, cause):
    Store(faulty_bucket.url).write("thing", b"content")
    faulty_bucket.proxy.inject(kind, seconds=60 if kind == "slow" else 0)
    with pytest.raises(StoreError, match=f"cannot read {faulty_bucket.url}/thing: .*{cause}") as caught:
        Store(faulty_bucket.url, timeout=0.5).read("thing")
    assert SECRET not in str(caught.value) and "\n" not in str(caught.value)


def test_wrong_credentials_and_a_wrong_bucket_are_not_a_missing_object(bucket, monkeypatch):
    with pytest.raises(StoreError, match="NoSuchBucket"):
        Store("s3://absent/folder").read("thing")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-secret")
    with pytest.raises(StoreError, match=r"403 Forbidden: SignatureDoesNotMatch.*credentials"):
        Store(bucket.url).objects()


@pytest.mark.parametrize(
    "url", ["s3://", "s3://me:hunter2@b/x", "az://b/x?sig=hunter2", "file://here/x", "gs://b/../x", "ftp://b/x"]
)
def test_a_malformed_url_is_refused_without_showing_its_secret(url):
    with pytest.raises(InputError, match=r"^sync\.url: ") as caught:
        check_url(url, "sync.url")
    assert "hunter2" not in str(caught.value)


def test_a_fork_is_refused_where_it_would_hang(tmp_path):
    store = Store(f"file://{tmp_path}")
    store.write("thing", b"content")

    def child():
        with pytest.raises(InputError, match="fork"):
            store.read("thing")
        os._exit(7)

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(30)
    assert process.exitcode == 7


@pytest.mark.parametrize("scheme", ["gs", "az"])
def test_the_other_clouds_are_asked_where_the_environment_says(faulty_bucket, monkeypatch, scheme):
    """No server of theirs is at hand, so the proxy answers by itself."""
    endpoint = faulty_bucket.environment["AWS_ENDPOINT_URL"]
    key = {"gcs_base_url": endpoint, "disable_oauth": True, "client_email": "", "private_key": "", "private_key_id": ""}
    for name in [name for name in os.environ if name.startswith(("GOOGLE_", "AZURE_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("GOOGLE_SERVICE_ACCOUNT_KEY", json.dumps(key))
    monkeypatch.setenv("GOOGLE_ALLOW_HTTP", "true")
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", "account")
    monkeypatch.setenv("AZURE_STORAGE_SAS_KEY", "sv=1&sig=hunter2")
    monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", endpoint)
    monkeypatch.setenv("AZURE_ALLOW_HTTP", "true")
    faulty_bucket.proxy.inject("expired")
    with pytest.raises(StoreError, match=f"cannot read {scheme}://pail/folder/thing: .*ExpiredToken") as caught:
        Store(f"{scheme}://pail/folder", timeout=5).read("thing")
    assert unquote(faulty_bucket.proxy.seen[0].path).startswith("/pail/folder/thing")
    assert "hunter2" not in str(caught.value)
