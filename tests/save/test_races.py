"""A save against a reader, and against another save. Each test forces the order of their steps."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._save.commit.files import Replacement
from lazyckpt._storage.local import locks
from lazyckpt._storage.local.location import LocalLocation
from lazyckpt._storage.remote import lease
from lazyckpt._storage.remote.files import RemoteLocation
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of
from tests.reference import assert_all_same
from tests.save.interrupt import weights

NAME = "model.safetensors"
INDEX = NAME + ".index.json"
STORES = ["s3", pytest.param("s3_tls", marks=pytest.mark.slow), "gcs", "azure"]


class Place:
    """A folder in one kind of storage."""

    def __init__(self, url, options):
        self.url, self.options = url, options

    def save(self, value, size=1200, **options):
        tensors = weights(value) if isinstance(value, int) else value
        return lazyckpt.save(tensors, self.url, max_shard_size=size, storage_options=self.options, **options)

    def open(self, name=""):
        return lazyckpt.open(self.url + name, storage_options=self.options)

    def location(self):
        return location_of(self.url, OpenState(storage_options=self.options, is_saving=True))

    def assert_holds(self, value, paths):
        assert_all_same(self.open().load(), weights(value))
        assert sorted(self.location().scan()) == sorted(map(os.path.basename, paths))


@pytest.fixture(params=["local", *STORES])
def place(request, tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "lock_timeout", 0)
    monkeypatch.setattr(tuning, "lease_poll", 0.01)
    monkeypatch.setattr(tuning, "lease_renewal", 0.05)
    if request.param == "local":
        return Place(f"{tmp_path}/out/", {})
    store = request.getfixturevalue(request.param)
    return Place(f"{store.url}/out/", getattr(store, "options", {}))


def before(monkeypatch, owner, method, action, when=lambda *_: True):
    """Do something just before the first call of a method for which `when` holds. Gives a list of its result."""
    real, results, pending = getattr(owner, method), [], [action]

    def hooked(*arguments, **options):
        if pending and when(*arguments):
            results.append(pending.pop()())
        return real(*arguments, **options)

    monkeypatch.setattr(owner, method, hooked)
    return results


def refused(action):
    def attempt():
        with pytest.raises(OSError, match="Another save is writing"):
            action()

    return attempt


def backwards(value):
    """The shards keep their names and get other tensors, so the index differs."""
    return dict(reversed(weights(value).items()))


@pytest.mark.parametrize("size", [1200, 800, None])
def test_an_index_that_is_replaced_before_the_listing(place, monkeypatch, size):
    place.save(0)
    kind = type(place.location())
    before(monkeypatch, kind, "listing", lambda: place.save(backwards(100), size))
    with pytest.raises(lazyckpt.SourceChangedError):
        place.open(INDEX)


@pytest.mark.parametrize("opened", ["", INDEX])
@pytest.mark.parametrize("name", ["model.safetensors", "a.safetensors"])
def test_a_whole_save_at_any_point_of_a_local_listing(tmp_path, monkeypatch, opened, name):
    """With the second name, the listing sees the index before its shards."""
    for at in range(6):
        place, calls = Place(f"{tmp_path}/{at}/{name}", {}), iter(range(99))
        index = place.save(0)[-1]
        with monkeypatch.context() as patch:
            patch.setattr(
                "lazyckpt._storage.local.location.sorted", lambda x: sorted(x, reverse=name != NAME), raising=False
            )
            done = before(patch, LocalLocation, "as_shard", lambda: place.save(100), lambda _: next(calls) == at)  # noqa: B023
            with suppress(lazyckpt.SourceChangedError):
                loaded = lazyckpt.open(index if opened else os.path.dirname(index)).load()
                assert_all_same(loaded, weights(100 if done else 0))


def test_a_listing_in_the_middle_of_a_commit(place, monkeypatch):
    place.save(0)
    kind, index = type(place.location()), location_of(place.url + INDEX, OpenState(storage_options=place.options))
    source, copy = index.open(), kind.copy_to

    def copy_the_first_and_stop(staged, target):
        if "00001-of" not in target.name:
            raise ConnectionError
        copy(staged, target)

    with monkeypatch.context() as patch, pytest.raises(ConnectionError):
        patch.setattr(kind, "copy_to", copy_the_first_and_stop)
        patch.setattr(tuning, "commit_workers", 1)
        place.save(100)
    with pytest.raises(lazyckpt.SourceChangedError):
        source.location.check_unchanged(source.location.parent().listing())
    interim = place.open()
    assert_all_same(place.open().load(), weights(100))
    paths = place.save(200)
    with pytest.raises(lazyckpt.SourceChangedError):
        interim.load()
    place.assert_holds(200, paths)


@pytest.mark.parametrize("place", STORES, indirect=True)
def test_checking_an_index_takes_no_request(place):
    place.save(0)
    assert [place.open(name).stats.requests for name in ("", INDEX)] == [2, 2]


@pytest.mark.parametrize(("old", "other_size"), [(True, 1200), (True, 800), (True, None), (False, 800)])
def test_a_save_that_finishes_while_another_writes_is_replaced_whole(place, monkeypatch, old, other_size):
    if old:
        place.save(0)
    before(monkeypatch, Replacement, "commit", lambda: place.save(200, other_size))
    with ThreadPoolExecutor(1) as pool:  # with which a first save to a store takes no lock before its commit
        paths = place.save(100, executor=pool)
    place.assert_holds(100, paths)


@pytest.mark.parametrize("old", [False, True])
def test_no_save_gets_into_the_commit_of_another(place, monkeypatch, old):
    if old:
        place.save(0)
    done = before(monkeypatch, Replacement, "_publish", refused(lambda: place.save(200)))
    place.assert_holds(100, place.save(100))
    assert done


@pytest.mark.parametrize("place", STORES, indirect=True)
def test_a_first_save_to_a_store_holds_the_lock_and_copies_nothing(place, monkeypatch):
    monkeypatch.delattr(RemoteLocation, "copy_to")
    second_shard = lambda location, _: "00002-of" in location.name  # noqa: E731
    done = before(monkeypatch, RemoteLocation, "create", refused(lambda: place.save(200)), second_shard)
    place.assert_holds(100, place.save(100))
    assert done


def test_overwrite_is_decided_under_the_lock(place, monkeypatch):
    paths = before(monkeypatch, Replacement, "begin", lambda: place.save(200))
    with pytest.raises(FileExistsError):
        place.save(100, overwrite=False)
    place.assert_holds(200, paths[0])


def test_one_file_and_shards_do_not_remove_each_other(place, monkeypatch):
    place.save(0)
    paths = before(monkeypatch, Replacement, "commit", lambda: place.save(200))
    with pytest.raises(OSError, match="Another save has replaced"):
        place.save(100, size=None)
    place.assert_holds(200, paths[0])


def test_a_save_waits_for_a_commit_that_is_under_way(place, monkeypatch):
    monkeypatch.setattr(tuning, "lock_timeout", 60)
    monkeypatch.setattr(tuning, "lease_renewal", 60)
    (lock := place.location().lock(NAME)).acquire()
    waiter = lease.Lease if isinstance(lock, lease.Lease) else locks
    done = before(monkeypatch, waiter, "_wait_for_holder" if waiter is lease.Lease else "pause", lock.release)
    place.assert_holds(100, place.save(100))
    assert done


@pytest.mark.parametrize("place", STORES, indirect=True)
@pytest.mark.parametrize("old", [False, True])
def test_a_stalled_save_loses_its_lock_and_then_touches_nothing(place, monkeypatch, old):
    """To the other save, it is as if killed."""
    now = [1.0]
    monkeypatch.setattr(lease, "time", SimpleNamespace(time=lambda: now[0], monotonic=lambda: now[0]))
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: None)
    monkeypatch.setattr(lease, "pause", lambda _: now.append(now.pop() + tuning.lease_expiry / 2))
    if old:
        place.save(0)
        paths = before(monkeypatch, Replacement, "_publish", lambda: place.save(200))
    else:
        paths = before(monkeypatch, RemoteLocation, "create", lambda: place.save(200))
    with pytest.raises(OSError, match="another has taken over"):
        place.save(100)
    place.assert_holds(200, paths[0])


@pytest.mark.parametrize("place", STORES, indirect=True)
def test_of_two_saves_that_find_an_expired_lock_one_gets_it(place, monkeypatch):
    monkeypatch.setattr(tuning, "lease_expiry", 0)
    monkeypatch.setattr(lease.Lease, "_keep_renewing", lambda _: None)
    dead, first, second = (place.location().lock(NAME) for _ in range(3))
    dead.acquire()
    assert not first._write() and not second._write()
    assert [first._write(), second._write()] == [True, False]


def test_a_store_that_refuses_conditional_writes_is_saved_to_without_a_lock(gcs):
    gcs.server.intercept = lambda asked: (
        "ifGenerationMatch" in asked.path and asked.command == "POST" and asked.refuse(501, "")
    )
    place = Place(f"{gcs.url}/out/", gcs.options)
    for value in (0, 100):
        place.assert_holds(value, place.save(value))


def test_the_lock_of_a_killed_process_is_free(tmp_path, monkeypatch):
    monkeypatch.setattr(tuning, "lock_timeout", 0)
    code = "import lazyckpt._storage.local.locks as m, sys; m.FileLock(sys.argv[1]).acquire(); print(); input()"
    place = Place(f"{tmp_path}/", {})
    command = [sys.executable, "-uc", code, place.location().lock(NAME)._path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        refused(lambda: place.save(0))()
        holder.kill()
    place.assert_holds(100, place.save(100))


@pytest.fixture
def models(tmp_path):
    for value in (100, 200):
        for part in ("unet", "vae"):
            lazyckpt.save(weights(value), f"{tmp_path}/{value}/{part}/")
        (tmp_path / str(value) / "model_index.json").write_text(json.dumps({"value": value}))
    return tmp_path


def assert_converted(url, value, options):
    for part in ("unet/", "vae/"):
        assert_all_same(lazyckpt.open(url + part, storage_options=options).load(), weights(value))
    config = location_of(url + "model_index.json", OpenState(storage_options=options))
    assert json.loads(config.read_start(99)) == {"value": value}


def test_two_conversions_do_not_share_out_a_folder(place, models, monkeypatch):
    def convert(value):
        lazyckpt.convert(models / str(value), place.url, overwrite=True, storage_options=place.options)

    is_second = lambda replacement, *_: "vae" in replacement._folder.name  # noqa: E731
    done = before(monkeypatch, Replacement, "commit", refused(lambda: convert(200)), is_second)
    convert(100)
    assert done
    assert_converted(place.url, 100, place.options)


def test_a_conversion_copies_what_another_has_changed_since_its_plan(models, monkeypatch):
    def convert(value):
        lazyckpt.convert(models / str(value), f"{models}/out/", overwrite=True)

    convert(100)
    before(monkeypatch, locks.FileLock, "acquire", lambda: convert(200))
    convert(100)
    assert_converted(f"{models}/out/", 100, {})
