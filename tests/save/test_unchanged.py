"""Bytes that do not change stay on the server."""

import hashlib
import io
import threading

import numpy as np
import pytest
import safetensors.numpy

import lazyckpt

MIB = 1 << 20
BREAK = 11 * MIB  # one part down and up, and the requests
REFUSAL = b"HTTP/1.1 501 Not Implemented\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.fixture(scope="module")
def tensors():
    """42 MiB, in tensors that are each too short to be copied alone."""
    random = np.random.default_rng(0)
    return {f"w{n:02}": random.integers(0, 1 << 16, (1024, 1536), np.uint16) for n in range(14)}


@pytest.fixture
def source(s3, tensors, relay):
    s3.fs.pipe_file(f"{s3.url}/in.safetensors", safetensors.numpy.save(tensors))
    with lazyckpt.open(f"{s3.url}/in.safetensors") as checkpoint:
        yield checkpoint


def assert_holds(s3, paths, expected):
    found = {}
    for path in paths:
        if path.endswith(".safetensors"):
            found |= safetensors.numpy.load(s3.fs.cat_file(path))
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert found[name].dtype == array.dtype and np.array_equal(found[name], array), name


def is_copy(data):
    return b"x-amz-copy-source-range" in data[:4096].lower()


EDITS = {
    "renamed and reversed": lambda old: {f"new.{name}": old[name] for name in reversed(list(old))},
    "selected": lambda old: {name: old[name] for name in list(old)[1:-1]},
    "first changed": lambda old: {**old, "w00": np.ones(3, np.float32), "empty": np.ones(0, np.uint16)},
    "rows cut off": lambda old: {**old, "w00": old["w00"][1001:], "w13": old["w13"][:7]},
    "a column kept": lambda old: {**old, "w13": old["w13"][:9, :1], "tied": old["w05"][3:5]},
}


@pytest.mark.parametrize("edit", EDITS)
def test_only_the_part_with_the_header_passes_through(s3, relay, source, tensors, edit):
    paths = lazyckpt.save(EDITS[edit](source), f"{s3.url}/out.safetensors")
    assert relay.moved < BREAK
    assert_holds(s3, paths, EDITS[edit](tensors))
    assert list(lazyckpt.open(paths[0])) == list(EDITS[edit](tensors))


def test_a_cast_tensor_is_read_and_its_neighbours_are_not(s3, relay, source, tensors):
    paths = lazyckpt.save(source, f"{s3.url}/out/", dtype=lambda name, _: "uint32" if name == "w07" else None)
    assert relay.moved < 2 * BREAK + 10 * MIB
    assert_holds(s3, paths, tensors | {"w07": tensors["w07"].astype(np.uint32)})


def test_a_source_is_replaced_by_itself_and_by_its_shards(s3, relay, source, tensors):
    url = f"{s3.url}/in.safetensors"
    lazyckpt.save(source, url, metadata={"note": "new"})
    assert lazyckpt.open(url).metadata["note"] == "new"
    lazyckpt.save(lazyckpt.open(url), url, max_shard_size=21 * MIB)
    paths = lazyckpt.save(lazyckpt.open(url + ".index.json").rename(str.upper), url, max_shard_size=21 * MIB)
    assert relay.moved < 5 * BREAK
    assert_holds(s3, paths, {name.upper(): array for name, array in tensors.items()})


def test_the_bytes_pass_through_if_the_store_declines(s3, relay, source, tensors):
    relay.intercept = lambda data: is_copy(data) and REFUSAL
    assert_holds(s3, lazyckpt.save(source, f"{s3.url}/out.safetensors"), tensors)
    assert relay.moved > 84 * MIB


def test_a_source_that_changes_meanwhile_leaves_nothing(s3, relay, source, tensors):
    other = safetensors.numpy.save({name: ~array for name, array in tensors.items()})
    lock, pending = threading.Lock(), [other]

    def replace_source(data):
        with lock:
            if is_copy(data) and pending:
                s3.fs.pipe_file(f"{s3.url}/in.safetensors", pending.pop())

    relay.intercept = replace_source
    with pytest.raises(lazyckpt.SourceChangedError):
        lazyckpt.save(source, f"{s3.url}/out/", max_shard_size=21 * MIB)
    assert not pending and not s3.fs.find(f"{s3.url}/out")
    assert not s3.fs.call_s3("list_multipart_uploads", Bucket=s3.url.removeprefix("s3://")).get("Uploads")


def test_a_manifest_has_the_digests_of_the_real_bytes(s3, source, tensors):
    paths = lazyckpt.save(source, f"{s3.url}/out/", manifest=True)
    assert hashlib.sha256(tensors["w07"]).hexdigest().encode() in s3.fs.cat_file(paths[-1])


def test_bytes_with_a_checksum_are_read_unless_checking_is_off(s3, relay):
    array = np.arange(8 * MIB, dtype=np.uint32)
    np.savez(file := io.BytesIO(), w=array)
    file.getbuffer()[file.getvalue().index(array[:4].tobytes()) + 4 * 5_000_000] ^= 1
    s3.fs.pipe_file(f"{s3.url}/in.npz", file.getvalue())
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.save(lazyckpt.open(f"{s3.url}/in.npz"), f"{s3.url}/out.safetensors")
    relay.moved = 0
    paths = lazyckpt.save(lazyckpt.open(f"{s3.url}/in.npz"), f"{s3.url}/out.safetensors", check=False)
    assert relay.moved < BREAK
    array[5_000_000] ^= 1
    assert_holds(s3, paths, {"w": array})


def test_big_endian_bytes_are_swapped(s3):
    array = np.arange(5 * MIB, dtype=">u4")
    np.save(file := io.BytesIO(), array)
    s3.fs.pipe_file(f"{s3.url}/in.npy", file.getvalue())
    (tensor,) = lazyckpt.open(f"{s3.url}/in.npy").values()
    assert_holds(s3, lazyckpt.save({"w": tensor}, f"{s3.url}/out.safetensors"), {"w": array.astype("<u4")})
