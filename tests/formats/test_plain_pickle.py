import io
import pickle

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._storage.streams import cursor
from tests.reference import Call, assert_reads_as, assert_same, rezip
from tests.samples.torch_formats import saved

RANDOM = np.random.default_rng(0)


@pytest.fixture
def dumped(tmp_path):
    def dump(obj, protocol):
        (tmp_path / "arrays.pkl").write_bytes(pickle.dumps(obj, protocol))
        return tmp_path / "arrays.pkl"

    return dump


@pytest.mark.parametrize("protocol", range(6))
def test_arrays_of_every_size_and_the_values_beside_them(dumped, protocol):
    base = RANDOM.random((40, 30, 20))
    arrays = {"c": base, "again": base, "f": np.asfortranarray(base), "small": base[0, 0], "mid": base[0].astype(">f4")}
    plain = {"bytes": base.tobytes(), "buffer": bytearray(base.tobytes()), "text": "é" * 70_000, "n": list(range(9000))}
    checkpoint = lazyckpt.open(dumped(plain | arrays, protocol))
    assert (checkpoint.format, checkpoint.metadata) == ("pickle", {})
    assert_reads_as(checkpoint, {name: torch.tensor(array.astype(array.dtype.name)) for name, array in arrays.items()})
    assert {name: checkpoint.tree[name] for name in plain} == plain
    for index in (np.s_[30:, ::-2], np.s_[3], np.s_[[9, 1], 4:]):
        assert_same(pickle.loads(pickle.dumps(checkpoint["c"]))[index].numpy(), base[index])


@pytest.mark.parametrize("protocol", range(6))
def test_an_opcode_may_straddle_any_edge_of_the_window(monkeypatch, protocol):
    values = [2**40, -(2**200), 1.5, "x" * 40, b"y" * 300, {"a": {1}}, range(3), np.float32(2), torch.float16] * 2
    data = pickle.dumps([b"z" * 600, *values, np.arange(99)], protocol)
    for step in range(1, 40):
        monkeypatch.setattr(cursor.Cursor, "cover", exact_cover(step))
        _, *found, array = lazyckpt.open(data).tree
        assert found == values
        assert_same(array.numpy(), np.arange(99))


def exact_cover(extra):
    def cover(self, start, length):
        start = min(start, self.end)
        return bytes(self.source.read(start, min(length + extra, self.end - start))), start

    return cover


@pytest.mark.parametrize("protocol", [3, 4, 5])
@pytest.mark.parametrize("kind", [np.asarray, torch.from_numpy])
def test_a_row_of_a_large_array_reads_little(dumped, protocol, kind):
    big = RANDOM.random((4096, 4096), np.float32)
    checkpoint = lazyckpt.open(dumped({"big": kind(big), "after": 1}, protocol), limits=lazyckpt.Limits(10_000))
    assert_same(checkpoint["big"][2000].numpy(), big[2000])
    assert checkpoint.tree["after"] == 1
    assert checkpoint.stats.bytes_read < 2_000_000


def test_a_python_2_string_is_an_arrays_data():
    big = RANDOM.random((500, 100))
    counted = big.nbytes.to_bytes(4, "little")
    data = pickle.dumps(big, 3).replace(b"B" + counted, b"T" + counted, 1)
    checkpoint = lazyckpt.open(data)
    assert checkpoint.stats.bytes_read < 10_000
    assert_same(checkpoint[""].numpy(), pickle.loads(data, encoding="latin1"))


def test_protocol_2_is_decoded_only_as_far_as_it_is_read(dumped):
    big = RANDOM.random((1024, 1024))
    checkpoint = lazyckpt.open(dumped([big, big + 1], 2))
    assert_same(checkpoint["1"][3].numpy(), big[3] + 1)
    assert checkpoint.stats.bytes_read < 200_000
    assert_same(checkpoint["0"].numpy(), big)


@pytest.mark.parametrize("damage", [b"\xff\xff", b"\xc4\x80", b"ab"])
def test_damaged_text_is_an_error(damage):
    data = pickle.dumps(np.full(50_000, 200, np.uint8), 2).replace(b"\xc3\x88", damage, 1)
    with pytest.raises(lazyckpt.FormatError, match="stored as text"):
        lazyckpt.open(data)[""].numpy()


@pytest.mark.parametrize("protocol", range(6))
def test_tensors_under_plain_pickle(dumped, protocol):
    module = torch.nn.Sequential(torch.nn.Linear(200, 100), torch.nn.BatchNorm1d(3).bfloat16())
    view = torch.arange(12).reshape(3, 4).T[1:]
    checkpoint = lazyckpt.open(dumped({"module": module, "view": view}, protocol))
    assert_reads_as(checkpoint, module.state_dict(prefix="module.") | {"view": view})


def test_arrays_in_a_torch_zip_are_lazy_too(tmp_path):
    big = RANDOM.random((1024, 1024))
    data = saved({"big": big, "w": torch.ones(2)}, pickle_protocol=4)
    checkpoint = lazyckpt.open(data)
    assert_same(checkpoint["big"][500].numpy(), big[500])
    assert checkpoint.stats.bytes_read < 200_000
    assert_same(lazyckpt.open(rezip(io.BytesIO(data), tmp_path / "a.pt", compression=8))["big"].numpy(), big)
    damaged = bytearray(data)
    damaged[5_000_000] ^= 1
    assert lazyckpt.verify(checkpoint)
    assert not lazyckpt.verify(lazyckpt.open(damaged))


def test_a_long_pickle_in_a_torch_zip_is_checked_against_its_crc():
    data = saved(["a" * 100 + str(number) for number in range(20_000)])
    assert len(lazyckpt.open(data).tree) == 20_000
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.open(data.replace(b"a15000", b"b15000"))


def test_remote_opening_reads_through_small_arrays_and_skips_large_ones(dumped, s3):
    small = lazyckpt.open(s3.put(dumped([np.full(1000, number) for number in range(1000)], 4)))
    assert small.stats.requests <= 8
    assert small["999"][0].numpy() == 999
    large = lazyckpt.open(s3.put(dumped([np.full(2**21, number) for number in range(3)], 4)))
    assert large.stats.requests <= 5
    assert large.stats.bytes_read < 2_000_000


def test_nothing_runs_and_limits_apply(dumped, tmp_path):
    path = dumped([Call(open, str(tmp_path / "made"), "w"), np.ones(99), [[np.ones(1)]], "x" * 5000], 4)
    assert lazyckpt.open(path).tree[0].name.endswith("io.open")
    assert not (tmp_path / "made").exists()
    for field in lazyckpt.Limits.__struct_fields__:
        with pytest.raises(lazyckpt.LimitError, match=field):
            lazyckpt.open(path, limits=lazyckpt.Limits(**{field: 1}))


def test_joblib_is_named():
    with pytest.raises(lazyckpt.FormatError, match="joblib"):
        lazyckpt.open(b"\x80\x03cjoblib.numpy_pickle\nNumpyArrayWrapper\n)\x81}b\x05\xff\xff")
