"""Parts over our own connections, on each cloud: checksums, bounds, faults, and copies within S3."""

import itertools
import os
import threading
import time
from functools import partial

import numpy as np
import pytest

import lazyckpt
from lazyckpt._base.sizes import MIB
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.tuning import tuning
from lazyckpt._storage import retry
from lazyckpt._storage.remote.http.connections import Client
from lazyckpt._storage.state import OpenState
from lazyckpt._storage.urls import location_of
from tests.clouds import Store
from tests.reference import assert_all_same
from tests.save.interrupt import state, weights
from tests.storage.test_s3 import is_direct

DATA = np.random.default_rng(0).bytes(22 * MIB)
SMALL = 128 << 10


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(tuning, "first_retry_pause", 0.001)


@pytest.fixture(params=["s3_tls", "azure", "gcs"])
def store(request):
    found = request.getfixturevalue(request.param)
    if isinstance(found, Store):
        return found
    write, read = (lambda key, data: found.fs.pipe(f"{found.url}/{key}", data)), found.fs.cat_file
    keys = partial(found.fs.find, found.url)
    return Store(found.url, {}, write, lambda key: read(f"{found.url}/{key}"), keys, found)


def unfinished(store):
    if hasattr(store.server, "fs"):
        return store.server.fs.call_s3("list_multipart_uploads", Bucket=store.url[5:]).get("Uploads")
    return getattr(store.server, "uploads", None)


def destination(url, options=None, **more):
    return location_of(url, OpenState(storage_options=options, is_saving=True, **more))


def around_bodies(monkeypatch, around):
    """`around(body, send)` makes each request that has a large body."""
    real = Client.send

    def send(client, method, url, headers, body=()):
        call = partial(real, client, method, url, headers)
        return around(body, call) if sum(map(len, body)) >= SMALL else call(body)

    monkeypatch.setattr(Client, "send", send)


def test_parts_go_side_by_side_from_borrowed_memory(store, monkeypatch):
    together, owners = threading.Barrier(3, timeout=60), []

    def around(body, send):
        owners.extend(memoryview(buffer).obj for buffer in body)
        together.wait()
        return send(body)

    around_bodies(monkeypatch, around)
    with destination(f"{store.url}/a b/é+.bin", store.options).create(len(DATA)) as output:
        output.write_borrowed(DATA)
    assert store.read("a b/é+.bin") == DATA
    assert [owner is DATA for owner in owners] == [True] * 3


@pytest.mark.parametrize("size", [MIB, 9 * MIB])
def test_the_server_notices_damage_and_gets_the_bytes_again(store, monkeypatch, size):
    counter = itertools.count()
    around_bodies(monkeypatch, lambda body, send: send(body if next(counter) else [bytes(len(b)) for b in body]))
    destination(store.url, store.options).put("file", DATA[:size])
    assert store.read("file") == DATA[:size]
    assert next(counter) == -(-size // tuning.upload_part) + 1


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failure_aborts_every_upload_of_a_save(store, monkeypatch, error):
    """The other upload learns of it by being cancelled."""
    store.write("a", b"old")
    folder, counter, has_sent = destination(store.url, store.options), itertools.count(), threading.Event()

    def around(body, send):
        if next(counter):
            assert has_sent.wait(60)
            raise error
        response = send(body)
        has_sent.set()
        return response

    def write(name):
        with folder.child(name).create(0) as output:
            while True:
                output.write(DATA)

    around_bodies(monkeypatch, around)
    with pytest.raises(error):
        run_parallel(write, "ab", 2)
    assert (store.read("a"), len(store.keys())) == (b"old", 1)
    assert not unfinished(store)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["cut off", "reply lost"])
def test_replacing_shards_can_stop_at_any_request(store, monkeypatch, how):
    stop, count, seen, real = None, itertools.count(), [], retry.retried

    def retried(name, attempt):
        number = next(count)
        if stop is None or number < stop or (number > stop and how == "reply lost"):
            return real(name, attempt)
        if how == "reply lost":
            real(name, attempt)
        raise ConnectionError

    monkeypatch.setattr(retry, "retried", retried)
    save = partial(lazyckpt.save, max_shard_size=1200, storage_options=store.options)
    for at in itertools.count():
        save(weights(0), url := f"{store.url}/{at}/")
        stop, count = at, itertools.count()
        try:
            save(weights(100), url)
            has_failed = False
        except OSError:
            has_failed = True
        stop, made = None, next(count)
        loaded = lazyckpt.open(url, storage_options=store.options).load()
        seen.append(100 if np.array_equal(loaded["w0"], weights(100)["w0"]) else 0)
        assert_all_same(loaded, weights(seen[-1]))
        if not has_failed and made <= at:
            break
    assert [value for value, _ in itertools.groupby(seen)] == [0, 100]


def test_reused_memory_and_small_writes(endpoint, folder, monkeypatch):
    monkeypatch.setattr(tuning, "upload_part", SMALL)
    random, expected = np.random.default_rng(0), bytearray()
    with destination("s3://models/file").create(0) as output:
        for size in random.choice([0, 1, 999, SMALL // 2, SMALL, 2 * SMALL + 1], 40):
            expected += (data := bytearray(random.bytes(size)))
            if random.integers(2):
                output.write_borrowed(data)
            else:
                output.write(data)
                data[:] = bytes(size)
        assert output.position == len(expected)
    assert (folder / "file").read_bytes() == expected
    assert all(is_direct(seen) for seen in endpoint.log if seen.received)


class Crowd:
    """An `intercept` that holds requests for data until `wanted` have been in flight at once."""

    def __init__(self, wanted):
        self.wanted, self.now, self.most, self.changed = wanted, 0, 0, threading.Condition()

    def __call__(self, exchange):
        if exchange.seen.received or not exchange.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            with self.changed:
                self.now += 1
                self.most = max(self.most, self.now)
                self.changed.notify_all()
                self.changed.wait_for(lambda: self.most >= self.wanted, 20)
            time.sleep(0.01)
            with self.changed:
                self.now -= 1


@pytest.mark.parametrize("connections", [1, 3, 40])
def test_connections_bound_all_files_together(endpoint, folder, monkeypatch, connections):
    monkeypatch.setattr(tuning, "upload_part", 1000)
    data, top = DATA[: 1000 * (connections + 1)], destination("s3://models", connections=connections)
    endpoint.intercept = writers = Crowd(connections)
    run_parallel(lambda name: top.put(name, data), "ab", 2)
    source = location_of("s3://models/a", OpenState(connections=connections)).open()
    source.read(0, 1)  # which takes the bytes that came with the opening
    endpoint.intercept = readers = Crowd(connections)
    assert b"".join(run_parallel(lambda n: source.read(n, 1), range(1, 51), 50)) == data[1:51]
    assert (writers.most, readers.most, source.costs.workers) == (connections,) * 3


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), (2.5, TypeError), (True, TypeError)])
def test_connections_are_a_positive_count(value, error):
    with pytest.raises(error, match="connections"):
        OpenState(connections=value)


@pytest.mark.parametrize("obstacle", ["policy", "key", "no CRC"])
def test_parts_that_cannot_go_the_usual_way(endpoint, folder, monkeypatch, obstacle):
    monkeypatch.setattr(tuning, "upload_part", SMALL)
    key = {"s3_additional_kwargs": {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}}
    if obstacle == "policy":
        endpoint.intercept = lambda x: is_direct(x.seen) and x.fail(403, "AccessDenied")
    if obstacle == "no CRC":
        monkeypatch.setenv("AWS_REQUEST_CHECKSUM_CALCULATION", "when_required")
    destination("s3://models", key if obstacle == "key" else {}).put("file", DATA[: 3 * SMALL])
    assert (folder / "file").read_bytes() == DATA[: 3 * SMALL]
    header = {"key": "x-amz-server-side-encryption-customer-key", "no CRC": "Content-MD5"}.get(obstacle, "Host")
    assert all(header in seen.headers for seen in endpoint.log if seen.received)


def test_options_of_the_object_reach_a_small_one_too(endpoint, monkeypatch):
    monkeypatch.setattr(tuning, "upload_part", SMALL)
    top = destination("s3://models", {"s3_additional_kwargs": {"ServerSideEncryption": "aws:kms"}})
    top.put("small", b"small")
    top.put("large", DATA[: 2 * SMALL])
    assert [seen.key for seen in endpoint.log if "x-amz-server-side-encryption" in seen.headers] == [
        "models/small",
        "models/large",
    ]
    assert all(is_direct(seen) for seen in endpoint.log if "partNumber" in seen.target)


def copy_with_a_header(url, source):
    """Two ranges that join, after five other bytes: so all parts but the first can be copied."""
    with destination(url).create(len(DATA)) as output:
        assert output.can_copy(source)
        output.write(b"hello")
        output.copy(source, 3, 7 * MIB)
        output.copy(source, 3 + 7 * MIB, len(DATA) - 3 - 7 * MIB)
    return b"hello" + DATA[3:]


def test_minio_copies_ranges(s3_tls):
    s3_tls.fs.pipe(f"{s3_tls.url}/a é+", DATA)
    source = location_of(f"{s3_tls.url}/a é+", OpenState()).open()
    source.read(0, 1)
    before = source.open_state.stats.bytes_read
    assert copy_with_a_header(f"{s3_tls.url}/b", source) == s3_tls.fs.cat_file(f"{s3_tls.url}/b")
    assert source.open_state.stats.bytes_read - before <= 5 * MIB


@pytest.mark.parametrize("refusal", [None, (403, "AccessDenied"), (501, "NotImplemented"), (412, "PreconditionFailed")])
def test_a_store_that_insists_on_equal_parts_or_refuses_copies(endpoint, folder, refusal):
    (folder / "a").write_bytes(DATA)
    endpoint.intercept = lambda x: refusal and "x-amz-copy-source" in x.headers and x.fail(*refusal)
    expected = copy_with_a_header("s3://models/b", location_of("s3://models/a", OpenState()).open())
    assert (folder / "b").read_bytes() == expected
    assert endpoint.received == (len(expected) if refusal else 5 * MIB)


@pytest.mark.parametrize("heeds_conditions", [True, False])
def test_a_source_that_is_replaced_is_not_copied(endpoint, folder, heeds_conditions):
    def copy(exchange):
        if "x-amz-copy-source" in exchange.headers:
            exchange.store(heeds_conditions)

    (folder / "a").write_bytes(DATA)
    source, endpoint.intercept = location_of("s3://models/a", OpenState()).open(), copy
    (folder / "a").write_bytes(DATA[::-1] + b"more")
    with pytest.raises(lazyckpt.SourceChangedError, match="models/a"), destination("s3://models/b").create(0) as output:
        output.copy(source, 0, len(DATA))
    assert (os.listdir(folder), endpoint.uploads) == (["a"], {})


def test_only_files_of_the_same_store_are_copied(endpoint, folder):
    (folder / "a").write_bytes(b"a")
    alias = {"endpoint_url": endpoint.url.replace("127.0.0.1", "localhost")}
    others = [(str(folder / "a"), {}), (f"{endpoint.url}/models/a", {}), ("s3://models/a", alias)]
    with destination("s3://models/b").create(0) as output:
        assert not any(output.can_copy(location_of(url, OpenState(storage_options=o)).open()) for url, o in others)


@pytest.mark.parametrize("takes", ["a bare tag", "no tag"])
def test_a_412_that_is_no_race_leaves_the_lock_held(endpoint, folder, monkeypatch, takes):
    def ceph(exchange):
        condition = exchange.headers.get("If-Match", "") if exchange.command == "PUT" else ""
        if condition.startswith('"') or (condition and takes == "no tag"):
            exchange.fail(412, "PreconditionFailed")

    monkeypatch.setattr(tuning, "lease_expiry", 0)  # so that each step of the save renews the lock
    endpoint.intercept = ceph
    paths = lazyckpt.save(weights(0), "s3://models/", max_shard_size=1200)
    assert sorted(os.listdir(folder)) == sorted(map(os.path.basename, paths))
    assert state(str(folder)) == "old"
    assert any(not seen.headers.get("If-Match", '"').startswith('"') for seen in endpoint.log)
