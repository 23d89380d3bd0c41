import argparse
import collections
import datetime
import decimal
import os
import pathlib
import pickle
import sys

import ml_dtypes
import numpy as np
import pytest

import lazyckpt
from tests.reference import Call, assert_same, zip_with_pickle

Pair = collections.namedtuple("Pair", "left right")


class Settings(dict):
    pass


class Slotted:
    __slots__ = ("weight",)


@pytest.fixture
def opened(tmp_path):
    return lambda data: lazyckpt.open(zip_with_pickle(tmp_path / "model.pt", data))


VALUES = [
    [None, True, False, 0, 255, 65535, -1, 2**31, -(2**70), 1.5, float("inf"), 2 + 3j],
    ["", "é\n\\🙂\ud800", "x" * 300, b"", b"\x00\xff" * 200, bytearray(b"\xfe")],
    [(), (1,), (1, 2), (1, 2, 3), (1, 2, 3, 4), {1, 2}, frozenset({(1, "a")}), {(1, 2): {None: []}}, list(range(2500))],
    [range(1, 9, 2), slice(1, None), collections.deque([1], 5), collections.Counter("aab")],
    [collections.OrderedDict(b=1, a=2), collections.defaultdict(list, a=[1]), argparse.Namespace(a=[1])],
    [pathlib.Path("a/b"), pathlib.PureWindowsPath("c:/x"), decimal.Decimal("1.10"), datetime.timedelta(1, 2)],
    [datetime.date(2020, 2, 29), datetime.time(1, 2), datetime.datetime(2020, 1, 2, 3, tzinfo=datetime.UTC)],
    [np.float32(1.5), np.int64(-3), np.bool_(True), np.str_("é"), np.datetime64("2020-01-02"), np.dtype(">f2")],
]


@pytest.mark.parametrize("protocol", range(6))
def test_data_types_come_back_as_they_were(opened, protocol):
    tree = opened(pickle.dumps(VALUES, protocol)).tree
    assert tree == VALUES
    assert [list(map(type, row)) for row in tree] == [list(map(type, row)) for row in VALUES]


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_arrays_are_tensors(opened, protocol):
    base = np.arange(24.0).reshape(2, 3, 4)
    arrays = {
        "c": base,
        "again": base,
        "fortran": np.asfortranarray(base),
        "permuted": base.transpose(1, 0, 2),
        "big_endian": base.astype(">i4"),
        "scalar": np.array(2.5),
        "empty": np.ones((0, 2)),
        "text": np.array(["a", "éé"]),
        "dates": np.array(["2020-01-01"], "M8[10ms]"),
        "fields": np.array([(1, [2.0, 3.0])], [("a", ">i2"), ("b", "f4", 2)]),
        "bfloat16": base.astype(ml_dtypes.bfloat16),
    }
    checkpoint = opened(pickle.dumps(arrays | {"objects": np.array([{}, 1], object)}, protocol))
    assert list(checkpoint) == list(arrays)
    for name, array in arrays.items():
        assert_same(checkpoint[name].numpy(), array.astype(array.dtype.newbyteorder("=")))
    assert isinstance(checkpoint.tree["objects"], lazyckpt.Opaque)


@pytest.mark.parametrize("protocol", range(6))
def test_foreign_objects_are_opaque_and_their_tensors_have_names(opened, protocol):
    array, settings = np.ones(2), Settings(w=np.ones(2))
    settings.note = "n"
    checkpoint = opened(pickle.dumps({"pair": Pair(array, 2), "settings": settings, "class": Pair}, protocol))
    assert list(checkpoint) == ["pair.0", "settings.w"]
    pair, settings, cls = checkpoint.tree.values()
    assert (pair.name, pair.args[1], cls.name) == (f"{__name__}.Pair", 2, f"{__name__}.Pair")
    assert (settings.state, list(settings.dictitems)) == ({"note": "n"}, ["w"])


def test_slots(opened):
    slotted = Slotted()
    slotted.weight = np.ones(1)
    assert list(opened([slotted])) == ["0.weight"]


def test_python_2_opcodes(opened):
    data = b"(S'a\\n'\np0\nU\x02\xff\xfeI01\nL5L\n(I1\nimod\nOld\n(cmod\nOld\nI2\no2g0\nN0(N1l."
    text, binary, true, five, first, second, same, again = opened(data).tree
    assert (text, binary, true, five, again) == ("a\n", b"\xff\xfe", True, 5, "a\n")
    assert (first.name, first.args, second.args, same) == ("mod.Old", (1,), (2,), second)


def test_nothing_is_imported_or_called(opened, tmp_path):
    checkpoint = opened({"trap": Call(os.mkdir, str(tmp_path / "made")), "w": np.ones(1)})
    assert checkpoint.tree["trap"].args == (str(tmp_path / "made"),)
    assert lazyckpt.materialize(checkpoint.tree)["w"] == 1
    assert not (tmp_path / "made").exists()
    assert opened(b"cthis\ns\n.").globals == ("this.s",)
    assert "this" not in sys.modules


def doubling(levels):
    return b"2\x86" * levels


COLLIDING = b"".join(pickle.dumps(n * (2**61 - 1), 2)[2:-1] + b"N" for n in range(1, 10_000))
COPIES = b"ccollections\nOrderedDict\nq\x00" + pickle.dumps([(n, n) for n in range(999)], 2)[2:-1].replace(
    b"q\x00", b"", 1
)


@pytest.mark.parametrize(
    ("data", "error"),
    [
        (b"\x8e" + (2**40).to_bytes(8, "little") + b".", lazyckpt.FormatError),
        (b"})" + b"\x85" * 300_000 + b"Ns.", lazyckpt.LimitError),
        (b"})" + doubling(30) + b"Ns.", lazyckpt.LimitError),
        (b"}(" + COLLIDING + b"u.", lazyckpt.LimitError),
        (b"ccollections\nOrderedDict\n)R}\x8c\x05itemsNsb.", lazyckpt.FormatError),
        (COPIES + b"\x85r\xff\xff\0\0" + b"h\x00j\xff\xff\0\0R" * 2000 + b".", lazyckpt.LimitError),
        (b")" + b"\x85" * 300_000 + b".", lazyckpt.LimitError),
        (pickle.dumps(np.ones(1), 2)[:-1] + doubling(60) + b".", lazyckpt.LimitError),
        (b"}]Ns.", lazyckpt.FormatError),
        (b"h\x05.", lazyckpt.FormatError),
        (b"\xff.", lazyckpt.FormatError),
    ],
    ids="length deep-key shared-key colliding shadowing copies deep shared list-key memo opcode".split(),  # noqa: SIM905
)
def test_hazards_are_refused(opened, data, error):
    with pytest.raises(error, match="model.pt"):
        opened(data)


def test_hazards_that_are_harmless(opened):
    assert opened(b"K\x07r\xff\xff\xff\x7f.").tree == 7
    assert opened(b"c__builtin__\nbytearray\nJ\0\0\0\x7f\x85R.").tree.name == "builtins.bytearray"
    assert opened(b"cargparse\nNamespace\n}\x8c\x01xNsb.").tree.state == {"x": None}
    assert not hasattr(argparse.Namespace, "x")
    shared = lazyckpt.materialize(opened(b")" + doubling(10) + b".").tree)
    assert shared[0] is shared[1]
