"""What every source promises."""

import io
import itertools
import multiprocessing
import os
import pickle
import random
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from urllib.parse import quote

import fsspec
import pytest
import torch
from huggingface_hub import save_torch_state_dict

import lazyckpt
from lazyckpt._storage.location import Location
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.state import OpenState
from tests.reference import assert_all_same, assert_reads_as, assert_same

LISTED = ["path", "file-url", "s3", "s3fs", "s3-cached", "gcs", "azure", "hf", "memory", "zip"]
NAMED = [*LISTED, "http", "fsspec-http"]
ALL = [*NAMED, "bytes", "file-object"]
CHANGEABLE = ["s3", "s3fs", "gcs", "azure", "memory", "http", "fsspec-http"]


@dataclass
class Home:
    """Where the files of `folder` can be reached, once they are published."""

    locate: object
    publish: object = lambda: None
    options: dict = field(default_factory=dict)

    def open(self, name):
        return lazyckpt.open(self.locate(name), **self.options)

    def source(self, name):
        target = resolve(self.locate(name), OpenState(storage_options=self.options.get("storage_options")))
        return target.open() if isinstance(target, Location) else target


@pytest.fixture
def home(request, folder, tmp_path):
    kind = request.param
    if kind.startswith("s3"):
        s3 = request.getfixturevalue("s3")
        options = {"s3fs": {"storage_options": {"requester_pays": True}}, "s3-cached": {"cache": tmp_path / "cache"}}
        yield Home(f"{s3.url}/run/{{}}".format, lambda: s3.put(f"{folder}/", "run"), options.get(kind, {}))
    elif kind in ("gcs", "azure"):
        store = request.getfixturevalue(kind)
        yield Home(f"{store.url}/run/{{}}".format, lambda: store.put(folder, "run"), {"storage_options": store.options})
    elif kind.endswith("http"):
        options = {"storage_options": {"block_size": 0}} if kind == "fsspec-http" else {}
        server = request.getfixturevalue("endpoint").url
        yield Home(lambda name: f"{server}/models/{quote(name)}", options=options)
    elif kind == "hf":
        yield Home("hf://org/model/{}".format, options={"storage_options": request.getfixturevalue("hub").options})
    elif kind == "memory":
        fs, root = fsspec.filesystem("memory"), uuid.uuid4().hex
        yield Home(f"memory://{root}/{{}}".format, lambda: fs.put(f"{folder}/", f"/{root}", recursive=True))
        fs.rm(f"/{root}", recursive=True)
    elif kind == "zip":
        archive = tmp_path / "all"
        yield Home(f"zip://{{}}::file://{archive}.zip".format, lambda: shutil.make_archive(archive, "zip", folder))
    else:
        ways = {
            "path": lambda name: folder / name,
            "file-url": lambda name: (folder / name).as_uri(),
            "bytes": lambda name: (folder / name).read_bytes(),
            "file-object": lambda name: io.BytesIO((folder / name).read_bytes()),
        }
        yield Home(ways[kind])


def on(kinds):
    return pytest.mark.parametrize("home", kinds, indirect=True)


@pytest.fixture
def shards(folder):
    tensors = {f"layers.{n}.weight": torch.randn(20, 50) for n in range(6)}
    (folder / "sharded").mkdir()
    save_torch_state_dict(tensors, folder / "sharded", max_shard_size=8500)
    return tensors


@on(ALL)
def test_any_range_into_any_buffers(home, folder):
    rng = random.Random(0)
    (folder / "a b+é%41.bin").write_bytes(data := rng.randbytes(400_001))
    home.publish()
    source = home.source("a b+é%41.bin")
    assert source.size == len(data)
    for _ in range(12):
        buffers = [bytearray(rng.choice([0, 1, 17, 4096, 90_000])) for _ in range(rng.randrange(5))]
        length = sum(map(len, buffers))
        offset = rng.choice([0, len(data) - length, rng.randrange(len(data) - length)])
        source.read_into(offset, [memoryview(buffer) for buffer in buffers])
        assert b"".join(buffers) == data[offset : offset + length]
    with pytest.raises(lazyckpt.FormatError, match="truncated"):
        source.read(len(data) - 1, 2)


@on(ALL)
def test_tensors_slices_threads_and_closing(home, weights, folder):
    (folder / "empty.pt").touch()
    home.publish()
    with home.open("last.pt") as checkpoint, ThreadPoolExecutor(8) as pool:
        assert_reads_as(checkpoint, weights)
        picks = [(slice(n, None, 7), slice(3, 9)) for n in range(8)] + [[599, 0, 300]]
        for pick, got in zip(picks, pool.map(lambda pick: checkpoint["a"][pick].numpy(), picks)):
            assert_same(got, weights["a"][pick])
        assert checkpoint.stats.requests and checkpoint.stats.bytes_read >= weights["a"].nbytes
    with pytest.raises(lazyckpt.CheckpointError, match="closed"):
        checkpoint.load()
    with pytest.raises(lazyckpt.FormatError, match="empty"):
        home.open("empty.pt")


@on(NAMED)
def test_folders_indexes_lists_and_what_is_missing(home, shards, folder, request):
    home.publish()
    files = [home.locate(f"sharded/{path.name}") for path in sorted((folder / "sharded").glob("*-of-*"))]
    assert_all_same(lazyckpt.open(files, **home.options).load(), shards)
    kind = request.node.callspec.params["home"]
    for name in ["sharded/model.safetensors.index.json", "sharded/"] + ["sharded"] * (kind in LISTED):
        assert_all_same(home.open(name).load(), shards)
    for name in ("absent.pt", "absent", "sharded/absent/model.pt"):
        with pytest.raises(FileNotFoundError, match="absent"):
            home.open(name)


@on(LISTED)
def test_places(home, shards, weights):
    home.publish()
    top = resolve(home.locate("sharded"), OpenState(storage_options=home.options.get("storage_options"))).parent()
    assert list(top.listing()) == ["last.pt", "sharded"]
    for place in (top.listing()["sharded"], pickle.loads(pickle.dumps(top)).child("sharded")):
        with pytest.raises(IsADirectoryError):
            place.open()
        names = ("model.safetensors.index.json", "absent")
        assert [place.is_dir(), *(place.child(name).is_dir() for name in names)] == [True, False, False]
        assert "sharded/model.safetensors.index.json" in place.child("model.safetensors.index.json").open().name
        with pytest.raises(FileNotFoundError):
            place.child("absent").open()


@on(NAMED)
def test_pickles_are_small_references(home, weights, shards):
    home.publish()
    checkpoint = home.open("last.pt")
    assert_all_same(checkpoint.load(), weights)
    data = pickle.dumps(checkpoint["a"][5:9])
    assert len(data) < 3000
    assert_same(pickle.loads(data).numpy(), weights["a"][5:9])
    assert_all_same(pickle.loads(pickle.dumps(home.open("sharded/"))).load(), shards)


@on([kind for kind in ALL if kind != "zip"])  # fsspec's zip shares a file position with the parent
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_and_its_parent_both_read(home, weights):
    home.publish()
    checkpoint, expected = home.open("last.pt"), weights["a"].numpy().tobytes()

    def read():
        assert all(checkpoint["a"].numpy().tobytes() == expected for _ in range(3))

    read()
    child = multiprocessing.get_context("fork").Process(target=read, daemon=True)
    child.start()
    read()
    child.join(60)
    assert child.exitcode == 0
    read()


def replace(path):
    """With other bytes of the same length."""
    data, later = bytearray(path.read_bytes()), path.stat().st_mtime + 5
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, (later, later))


@on(CHANGEABLE)
def test_a_replaced_file_is_an_error(home, weights, folder):
    home.publish()
    checkpoint = home.open("last.pt")
    pickled = pickle.dumps(checkpoint["a"])
    replace(folder / "last.pt")
    home.publish()
    for read in (checkpoint.load, checkpoint["c"].numpy, pickle.loads(pickled).numpy):
        with pytest.raises(lazyckpt.SourceChangedError, match="last.pt"):
            read()


@on(["path", "s3", "s3fs", "s3-cached", "gcs", "azure", "memory"])
def test_a_shard_replaced_before_its_first_read_is_an_error(home, shards, folder):
    home.publish()
    assert_all_same(home.open("sharded").load(), shards)
    checkpoints = [home.open(name) for name in ("sharded", "sharded/model.safetensors.index.json")]
    replace(min((folder / "sharded").glob("*-of-*")))
    home.publish()
    for checkpoint, _ in itertools.product(checkpoints, range(2)):
        with pytest.raises(lazyckpt.SourceChangedError, match="00001-of"):
            checkpoint["layers.0.weight"].numpy()
