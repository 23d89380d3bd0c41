import io
import pickle
import zipfile

import numpy as np
import pytest

import lazyckpt
from lazyckpt._storage.memory import BufferSource
from lazyckpt._storage.source import Costs
from tests.reference import PLAIN, assert_all_same, assert_same
from tests.samples.array_formats import npy_bytes, npz_bytes, zip_bytes

CUBE = np.arange(24).reshape(2, 3, 4)
TABLE = np.array(
    [(1, [2, 3], ("é", b"x")), (4, [5, 6], ("ab", b""))],
    [("id", ">i4"), ("xy", "<f8", (2,)), ("inner", [("it's", "U2"), ('a"\n\\', "S1")])],
)
ARRAYS = {
    **{dtype: CUBE.astype(dtype) for dtype in PLAIN},
    "big": CUBE.astype(">f4"),
    "fortran": np.asfortranarray(CUBE),
    "both": np.asfortranarray(CUBE.astype(">c8")),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), order="F"),
    "text": np.array(["a", "权重"], ">U2"),
    "bytes": np.array([b"ab", b""]),
    "dates": np.array(["2020-01-02", "NaT"], "M8[10s]"),
    "table": TABLE,
    "titled": np.ones(2, [(("title", "name"), "i2")]),
    "wide": np.ones(2, [(f"field{n}", "u1") for n in range(200)]),
    "params/Dense_0/kernel.npy": CUBE,
}


def native(array):
    return array.astype(array.dtype.newbyteorder("="))


def with_header(text, data=b""):
    return b"\x93NUMPY\2\0" + len(text).to_bytes(4, "little") + text.encode() + data


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_npy(version):
    for array in ARRAYS.values():
        ck = lazyckpt.open(npy_bytes(array, version))
        assert (ck.format, list(ck), ck.metadata) == ("npy", [""], {})
        assert_same(ck.tree.numpy(), native(array))
        assert ck[""].raw() == array.tobytes()


@pytest.mark.parametrize("compressed", [False, True])
def test_npz(tmp_path, compressed):
    (path := tmp_path / "arrays").write_bytes(npz_bytes(ARRAYS, compressed))
    with np.load(path) as reference:
        expected = {name: native(array) for name, array in reference.items()}
    ck = lazyckpt.open(path)
    assert (ck.format, list(ck.tree), ck.metadata) == ("npz", list(ARRAYS), {})
    assert_all_same(ck.load(), expected)
    assert_all_same({name: tensor.numpy() for name, tensor in pickle.loads(pickle.dumps(ck)).items()}, expected)
    assert_same(ck["both"][::-1, [2, 0], 1:].numpy(), expected["both"][::-1, [2, 0], 1:])
    assert ck["uint8"].numpy(copy=False).flags.writeable == compressed  # a map is read-only


def test_fields_with_padding():
    array = np.ones(3, np.dtype([("a", "u1"), ("b", "f8")], align=True))
    got = lazyckpt.open(npy_bytes(array))[""].numpy()
    assert got.dtype == array.dtype and (got == array).all()


def test_headers_of_other_writers():
    for text in (
        "{'descr': '<i2', 'fortran_order': False, 'shape': (2L,), }",
        '{"shape":(2,),"descr":u"<i2","fortran_order":False}',
    ):
        assert lazyckpt.open(with_header(text, b"\1\0\2\0"))[""].numpy().tolist() == [1, 2]


def test_field_names_that_look_like_python():
    array = np.ones(2, [("3L", "u1"), ('it\'s "L"\\\n', "i2"), ("-1", "f4")])
    assert lazyckpt.open(npy_bytes(array))[""].numpy().dtype == array.dtype


def test_a_header_is_capped():
    wide, wider = (np.ones(1, [(f"f{n}", "u1") for n in range(count)]) for count in (4000, 16_000))
    assert lazyckpt.open(npy_bytes(wide, (2, 0)))[""].numpy().dtype == wide.dtype
    with pytest.raises(lazyckpt.LimitError, match="at most 262,144"):
        lazyckpt.open(npy_bytes(wider, (2, 0)))


def test_objects_do_not_run_or_block_their_neighbours(tmp_path):
    class Maker:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    ck = lazyckpt.open(npz_bytes({"config": np.array([Maker()]), "w": CUBE}))
    assert_all_same(ck.load(), {"w": CUBE})
    assert isinstance(ck.tree["config"], lazyckpt.Opaque)
    with pytest.raises(lazyckpt.FormatError, match="Python objects"):
        lazyckpt.open(npy_bytes(np.array([Maker()])))
    assert not (tmp_path / "ran").exists()


def test_other_members_and_none():
    ck = lazyckpt.open(zip_bytes({"a/": b"", "w.npy": npy_bytes(CUBE), "note": b"hi", "__MACOSX/._w.npy": b"junk"}))
    assert (list(ck), list(ck.tree), ck.tree["note"].raw()) == (["w"], ["w", "note"], b"hi")
    assert lazyckpt.open(npz_bytes({})).load() == {}


@pytest.mark.parametrize("write", [npy_bytes, lambda array: npz_bytes({"": array, "after": CUBE})])
def test_a_row_costs_little(tmp_path, write):
    array = np.arange(1 << 24, dtype=np.float32).reshape(4096, 4096)
    (path := tmp_path / "large").write_bytes(write(array))
    ck = lazyckpt.open(path)
    assert_same(ck[""][3000].numpy(), array[3000])
    assert ck.stats.bytes_read < 2e6


@pytest.mark.parametrize("compressed", [False, True])
def test_close_headers_share_a_request_and_far_ones_skip_the_data(monkeypatch, compressed):
    monkeypatch.setattr(BufferSource, "costs", Costs(gap=1 << 20, piece=8 << 20, workers=8, peek=1 << 16))
    random = np.random.default_rng(0)
    small = lazyckpt.open(npz_bytes({f"w{n}": random.random(200) for n in range(1000)}, compressed))
    assert len(small) == 1000 and small.stats.requests <= 4
    large = lazyckpt.open(npz_bytes({f"w{n}": random.random(50_000) for n in range(10)}, compressed))
    assert len(large) == 10 and large.stats.bytes_read < 200_000


def test_opening_from_disk_skips_even_small_arrays(tmp_path):
    (path := tmp_path / "many").write_bytes(npz_bytes({f"w{n}": np.zeros(1000) for n in range(100)}))
    assert lazyckpt.open(path).stats.bytes_read < path.stat().st_size / 10


def test_a_deflated_member_is_decoded_once():
    arrays = {name: np.random.default_rng(0).integers(0, 4, 12 << 20, np.uint8) for name in "ab"}
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, array in arrays.items():
            archive.writestr(f"{name}.npy", npy_bytes(array))
    ck = lazyckpt.open(buffer.getvalue())
    assert_all_same(ck.load(), arrays)
    assert ck.stats.bytes_read < len(buffer.getvalue()) + 10_000


@pytest.mark.parametrize(
    ("descr", "shape", "cause"),
    [
        ("'<f4'", "(3,)", "truncated.*4 more"),
        ("'<f4'", f"({2**40}, {2**40})", "overflows"),
        ("'<f4'", "(-1,)", "damaged"),
        ("'<f4'", "(2)", "shape"),
        ("'M8[s/0]'", "(1,)", "not a numpy dtype"),
        ("[('a', 'u1', (-1,))]", "(1,)", "damaged"),
        ("[('a', 'V2000000000'), ('b', 'V2000000000'), ('c', 'V294967300')]", "(1,)", "dtype|truncated"),
        ("'|S0'", f"({2**60},)", "no size"),
        ("__import__('os')", "()", "damaged"),
        ("[" * 10_000, "()", "damaged"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_header(descr, shape, cause):
    data = with_header(f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}", bytes(8))
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(data)
    with pytest.raises(lazyckpt.FormatError, match=f"tensor 'w'.*({cause})"):
        lazyckpt.open(zip_bytes({"w.npy": data}))


@pytest.mark.parametrize("filler", [" " * 20_000_000, "()," * 200_000], ids=["spaces", "items"])
def test_a_header_that_is_a_bomb(filler):
    with pytest.raises(lazyckpt.LimitError, match="unpack"):
        lazyckpt.open(zip_bytes({"w.npy": with_header(f"{{'descr': [{filler}]}}")}, zipfile.ZIP_DEFLATED))
