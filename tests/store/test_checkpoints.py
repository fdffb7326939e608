"""`save`, `restore` and `load` on a real S3 server, also while it misbehaves."""

import os
from contextlib import suppress

import pytest
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file

from shardwise import CheckpointError, InputError, Shard, load, restore, save
from shardwise.errors import DamagedCheckpointError
from shardwise.weights.checkpoint.places import Url, download, upload
from shardwise.weights.store import Store
from tests.support import memory, models, states
from tests.support.processes import Process, run_ranks

MIB = 1 << 20


def make(seed=0, large=(1500, 1000)):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"large": large, "odd": (7, 3), "scalar": (), "empty": (0, 2)}
    state = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
    return state | {"strided": torch.randn(30, 20, generator=generator).T, "bytes": torch.arange(seed, seed + 5).byte()}


def blank(state):
    return {name: torch.zeros(tensor.shape, dtype=tensor.dtype) for name, tensor in state.items()}


def assert_holds(url, expected):
    restore(url, state=(state := blank(expected)))
    torch.testing.assert_close(state, expected, rtol=0, atol=0)


def data_file(url):
    (name,) = (name for name in Store(url).objects() if name.startswith("rank-"))
    return name


@pytest.fixture(params=["s3", "file"])
def url(request, tmp_path):
    return (request.getfixturevalue("bucket").url if request.param == "s3" else f"file://{tmp_path}") + "/saved"


def test_a_url_holds_the_same_format_as_a_folder(url, tmp_path):
    state = make(large=(4500, 1000))
    save(url, state=make(1))
    save(url, state=state, extra={"step": 2}, background=True).wait()
    download(Url.open(url), Store(url).objects(), tmp_path / "copy")
    assert {path.name for path in (tmp_path / "copy").iterdir()} == {"manifest.json", data_file(url)}
    torch.testing.assert_close(load_file(tmp_path / "copy" / data_file(url)), state, rtol=0, atol=0)
    assert_holds(tmp_path / "copy", state)
    assert restore(url, state={})["step"] == 2

    save(tmp_path / "on-disk", state=state)
    for path in (tmp_path / "on-disk").iterdir():
        upload(path, Url.open(f"{url}-uploaded") / path.name)
    assert_holds(f"{url}-uploaded", state)


@pytest.mark.parametrize("budget", [64, "300KiB", "256MiB"])
def test_any_box_is_read_in_any_dtype_within_any_budget(url, budget):
    state = make(large=(40, 30) if budget == 64 else (1500, 1000))
    save(url, state=state, budget="16MiB")
    rows, columns = state["large"].shape
    places = [(slice(3, rows - 7), slice(11, columns // 2)), (slice(rows - 2, rows), slice(0, columns))]
    parts = [torch.zeros_like(state["large"][place], dtype=torch.float64) for place in places]
    shards = [Shard(part, (rows, columns), (r.start, c.start)) for part, (r, c) in zip(parts, places, strict=True)]
    load(
        wanted := {"large": shards, "strided": torch.zeros(30, 20).T, "bytes": torch.zeros(5).byte()},
        url,
        budget=budget,
    )
    assert all(torch.equal(part, state["large"][place].double()) for part, place in zip(parts, places, strict=True))
    assert torch.equal(wanted["strided"], state["strided"]) and torch.equal(wanted["bytes"], state["bytes"])


def save_rows(environment, url):
    os.environ.update(environment)
    save(url, state=states.fill(states.make("rows", dist.get_rank(), dist.get_world_size()), 1))


def restore_columns(environment, url):
    os.environ.update(environment)
    state = states.make("columns", dist.get_rank(), dist.get_world_size())
    restore(url, state=state)
    assert not states.wrong_names(state, 1)


def test_two_ranks_save_and_three_restore_on_another_layout(bucket):
    run_ranks(2, save_rows, bucket.environment, bucket.url)
    run_ranks(3, restore_columns, bucket.environment, bucket.url)


def test_a_hugging_face_folder_fills_a_model_on_the_meta_device(bucket, tiny, tmp_path):
    expected = transformers.AutoModelForCausalLM.from_pretrained(tiny("qwen3_moe"))
    expected.save_pretrained(tmp_path, max_shard_size="20KB")
    for path in tmp_path.iterdir():
        upload(path, Url.open(bucket.url) / path.name)
    load(model := models.on_meta(tmp_path), bucket.url)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_requests_grow_with_bytes_and_not_with_tensors(faulty_bucket):
    def requests(count):
        state = {f"w{index}": torch.full(((4 << 20) // count,), float(index)) for index in range(count)}
        faulty_bucket.proxy.seen.clear()
        save(f"{faulty_bucket.url}/{count}", state=state)
        assert_holds(f"{faulty_bucket.url}/{count}", state)
        return len(faulty_bucket.proxy.seen)

    assert requests(2048) <= requests(2) + 2 <= 22


def test_a_reader_downloads_about_what_it_needs(faulty_bucket):
    save(faulty_bucket.url, state=(state := make(large=(4000, 1000))))
    for check_first, downloads in ((False, 0.25), (True, 1.25)):
        faulty_bucket.proxy.seen.clear()
        quarter = Shard(torch.zeros(1000, 1000), (4000, 1000), (2000, 0))
        restore(faulty_bucket.url, state={"large": quarter}, check_first=check_first)
        assert torch.equal(quarter.tensor, state["large"][2000:3000])
        assert sum(seen.received for seen in faulty_bucket.proxy.seen) < downloads * state["large"].nbytes + MIB


def peaks(environment, url):
    os.environ.update(environment)
    state = {"copied": torch.ones(6000, 6000).T}
    save(url, state=make())
    assert_holds(url, make())
    with memory.resident_rise() as saving:
        save(url, state=state, budget="32MiB")
    with memory.resident_rise() as restoring:
        restore(url, state=state, budget="32MiB")
    return saving.bytes, restoring.bytes


def test_the_budget_bounds_the_memory_or_is_refused(bucket):
    with Process() as process:
        assert max(process.call(peaks, bucket.environment, bucket.url)) < 40 * MIB
    with pytest.raises(InputError, match=r"budget of 4 MiB is too small .* at least 16 MiB"):
        save(bucket.url, state={"copied": torch.ones(2000, 2000).T}, budget="4MiB")
    save(bucket.url, state={"copied": torch.ones(2000, 2000).T}, budget="16MiB")


@pytest.mark.parametrize("damage", ["flipped", "truncated", "missing"])
def test_a_damaged_object_is_named_before_anything_changes(bucket, damage):
    save(bucket.url, state=make())
    store, name = Store(bucket.url), data_file(bucket.url)
    content = bytearray(store.read(name))
    content[-2 * MIB] ^= 1
    if damage == "missing":
        store.delete([name])
    else:
        store.write(name, content[:-1] if damage == "truncated" else content)
    state = blank(make())
    for read in (lambda: restore(bucket.url, state=state), lambda: load(state, bucket.url)):
        with pytest.raises(DamagedCheckpointError, match=f"{bucket.url}/{name} is"):
            read()
        assert not any(tensor.any() for tensor in state.values())
    with pytest.raises(DamagedCheckpointError, match=name):
        restore(bucket.url, state=state, check_first=False)


@pytest.mark.parametrize("kind", ["503", "reset", "flip"])
def test_no_single_fault_keeps_a_restore_from_being_whole(faulty_bucket, monkeypatch, kind):
    monkeypatch.setenv("SHARDWISE_STORE_TIMEOUT", "10")
    save(faulty_bucket.url, state=make())
    for request in range(3):  # the header, the check, and the read
        faulty_bucket.proxy.inject(kind, "GET .*rank-", after=request, times=1)
        assert_holds(faulty_bucket.url, make())
        faulty_bucket.proxy.heal()


@pytest.mark.parametrize("kind", ["503", "expired", "lost"])
@pytest.mark.parametrize("request_", ["PUT .*rank-", "PUT .*manifest", "GET .*rank-"])
def test_a_lasting_fault_is_a_clear_error_that_costs_no_checkpoint(faulty_bucket, monkeypatch, kind, request_):
    url, old, new = faulty_bucket.url, make(1, (9, 9)), make(2, (9, 9))
    save(url, state=old)
    faulty_bucket.proxy.inject(kind, request_)
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=f"cannot (read|write) {url}/") as caught:
        patch.setenv("SHARDWISE_STORE_TIMEOUT", "0.4")
        if request_.startswith("GET"):
            restore(url, state=new)
        else:
            save(url, state=new, background=True).wait()
    assert not isinstance(caught.value, DamagedCheckpointError)
    faulty_bucket.proxy.heal()
    assert_holds(url, new if (kind, request_) == ("lost", "PUT .*manifest") else old)
    save(url, state=old)
    assert len(Store(url).objects()) == 2


def test_a_save_that_is_cut_off_after_any_request_leaves_the_old_or_the_new(faulty_bucket):
    url, proxy, found = faulty_bucket.url, faulty_bucket.proxy, []
    for requests in range(9):
        save(url, state=make(1, (9, 9)), extra={"seed": 1})
        proxy.inject("expired", after=requests)
        with suppress(CheckpointError):
            save(url, state=make(2, (9, 9)), extra={"seed": 2})
        proxy.heal()
        found.append(restore(url, state={})["seed"])
        assert_holds(url, make(found[-1], (9, 9)))
    assert found == sorted(found) and set(found) == {1, 2}


def test_a_first_save_that_did_not_finish_is_no_checkpoint(faulty_bucket):
    faulty_bucket.proxy.inject("expired", "PUT .*manifest")
    with pytest.raises(CheckpointError, match="ExpiredToken"):
        save(faulty_bucket.url, state=make())
    for read in (lambda url: restore(url, state=make()), lambda url: load(make(), url)):
        with pytest.raises(InputError, match="its save did not finish"):
            read(faulty_bucket.url)
        with pytest.raises(InputError, match=r"no checkpoint at|does not exist"):
            read(f"{faulty_bucket.url}/absent")


def save_seed(environment, url, seed):
    os.environ.update(environment)
    save(url, state=make(seed))


@pytest.mark.parametrize("moment", ["PUT .*rank-", "GET .*list-type", "PUT .*manifest", "DELETE|POST .*delete"])
def test_of_two_saves_that_overlap_one_stays_whole(faulty_bucket, moment):
    url = faulty_bucket.url
    save(url, state=make(1))
    with Process() as other:
        after = 1 if "list" in moment else 0
        faulty_bucket.proxy.inject(
            lambda: other.call(save_seed, faulty_bucket.environment, url, 3), moment, times=1, after=after
        )
        if "DELETE" in moment:
            save(url, state=make(2))
        else:
            with pytest.raises(CheckpointError, match="another program has written"):
                save(url, state=make(2))
    assert_holds(url, make(3))
    assert len(Store(url).objects()) == 2


def test_a_save_overwrites_nothing_of_anothers(bucket):
    Store(bucket.url).write("theirs/manifest.json", b"{}")
    for name in ("theirs", "theirs/manifest.json"):
        with pytest.raises(InputError, match="exists and is not a checkpoint"):
            save(f"{bucket.url}/{name}", state=make())
