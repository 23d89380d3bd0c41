"""joblib's files, plain and compressed, against `joblib.load`."""

import bz2
import gzip
import io
import lzma
import pickle
from types import SimpleNamespace

import joblib
import numpy as np
import pytest

import lazyckpt
from lazyckpt._base.tuning import tuning
from tests.reference import assert_all_same
from tests.samples.joblib_formats import dumped

ARRAYS = {
    "cube": np.arange(24.0).reshape(2, 3, 4),
    "fortran": np.asfortranarray(np.arange(6, dtype="i2").reshape(2, 3)),
    "scalar": np.array(1.5, "f4"),
    "empty": np.zeros((0, 3)),
    "large": np.arange(400_000, dtype="f4").reshape(-1, 100),
    "last": np.array([True, False]),
}
CODECS = ["zlib", "gzip", "bz2", "xz", "lzma", "lz4"]


@pytest.mark.parametrize("protocol", [0, 2, 4, 5])
def test_plain(protocol):
    saved = {"note": "x" * 100_000, "labels": np.array(["a", None]), **ARRAYS, "step": 7}
    ck = lazyckpt.open(dumped(saved, protocol=protocol))
    assert (ck.format, ck.tree["step"], ck.tree["labels"].state[-1]) == ("joblib", 7, ["a", None])
    assert_all_same(ck.load(), ARRAYS)


def test_plain_is_lazy(tmp_path):
    joblib.dump(ARRAYS, tmp_path / "model.joblib")
    ck = lazyckpt.open(tmp_path / "model.joblib", format="joblib")
    assert ck["large"][2000, :2].numpy().tolist() == [200_000, 200_001]
    assert ck.stats.bytes_read < 200_000


def test_files_from_before_arrays_were_aligned(monkeypatch):
    monkeypatch.setattr(joblib.numpy_pickle.NumpyArrayWrapper.__init__, "__defaults__", (False, None))
    assert_all_same(lazyckpt.open(dumped(ARRAYS)).load(), ARRAYS)


@pytest.mark.parametrize("held", [0, tuning.max_decompressed_in_memory])
@pytest.mark.parametrize("codec", CODECS)
def test_compressed(codec, held, monkeypatch):
    monkeypatch.setattr(tuning, "max_decompressed_in_memory", held)
    data = dumped(ARRAYS, compress=(codec, 1))
    ck = lazyckpt.open(data)
    assert ck.format == "joblib"
    assert_all_same(ck.load(), ARRAYS)
    assert ck["large"][5, 1].numpy() == 501
    with pytest.raises(lazyckpt.FormatError, match="cut short"):
        lazyckpt.open(data[:-3])


@pytest.mark.parametrize("module", [gzip, bz2, lzma])
def test_streams_that_follow_each_other(module):
    data = pickle.dumps({"cube": ARRAYS["cube"]})
    ck = lazyckpt.open(module.compress(data[:99]) + bytes(8) + module.compress(data[99:]) + bytes(512))
    assert ck.format == "pickle"
    assert_all_same(ck.load(), {"cube": ARRAYS["cube"]})


def test_without_the_lz4_package(tmp_path, monkeypatch):
    joblib.dump(ARRAYS, tmp_path / "model.joblib", compress=("lz4", 1))

    def missing(module):
        raise ModuleNotFoundError(name="lz4")

    monkeypatch.setattr("lazyckpt._base.errors.importlib", SimpleNamespace(import_module=missing))
    with pytest.raises(ModuleNotFoundError, match=r"lazyckpt\[lz4\]"):
        lazyckpt.open(tmp_path / "model.joblib")
    with pytest.raises(lazyckpt.FormatError, match="lz4"):
        lazyckpt.open((tmp_path / "model.joblib").read_bytes())


@pytest.mark.parametrize("compress", [0, 3])
def test_it_is_no_rival_to_a_folders_weights(tmp_path, compress):
    lazyckpt.save({"w": ARRAYS["cube"]}, tmp_path / "net.pt")
    joblib.dump(ARRAYS, tmp_path / "scaler.joblib", compress=compress)
    assert list(lazyckpt.open(tmp_path)) == ["w"]


def test_damage_is_found_on_opening():
    data = bytearray(dumped(ARRAYS, compress=("gzip", 1)))
    data[-6] ^= 1  # in the CRC
    with pytest.raises(lazyckpt.FormatError, match="gzip stream is damaged"):
        lazyckpt.open(bytes(data))


def test_what_unpacks_to_too_much(monkeypatch):
    data = dumped({"zeros": np.zeros(1_000_000)}, compress=("bz2", 1))
    with pytest.raises(lazyckpt.LimitError, match="max_file_bytes"):
        lazyckpt.open(data, limits=lazyckpt.Limits(max_file_bytes=1_000_000))
    monkeypatch.setattr(tuning, "min_unpacked_allowance", 1_000_000)
    with pytest.raises(lazyckpt.LimitError, match="unpack to over"):
        lazyckpt.open(data)
    assert lazyckpt.open(data, limits=lazyckpt.Limits(max_file_bytes=9_000_000)).nbytes == 8_000_000


@pytest.mark.parametrize("data", [b"ZF0x1f" + bytes(40), b"\x80\x02cjoblib.numpy_pickle\nNDArrayWrapper\n)\x81}b."])
def test_the_oldest_layouts_are_named(data):
    with pytest.raises(lazyckpt.FormatError, match=r"joblib before 0\.10"):
        lazyckpt.open(data)


@pytest.mark.slow
@pytest.mark.parametrize("compress", [0, 3])
def test_a_scikit_learn_model(compress):
    pytest.importorskip("sklearn")
    from sklearn.ensemble import RandomForestClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    inputs = np.random.default_rng(0).random((40, 3))
    model = make_pipeline(StandardScaler(), RandomForestClassifier(300, random_state=0))
    data = dumped(model.fit(inputs, np.array(["cat", "dog"] * 20, object)), compress=compress)
    loaded, expected = lazyckpt.open(data).load(), joblib.load(io.BytesIO(data))
    assert np.array_equal(loaded["steps.0.1.mean_"], expected[0].mean_)
    tree = expected[1].estimators_[299].tree_
    assert np.array_equal(loaded["steps.1.1.estimators_.299.tree_.values"], tree.value)
    assert np.array_equal(loaded["steps.1.1.estimators_.299.tree_.nodes"]["threshold"], tree.threshold)
