import gzip
import io
import tarfile
import zipfile

import pytest
import torch
import zstandard
from safetensors.torch import save

import lazyckpt
from tests.samples.array_formats import samples, zip_bytes

BUNDLE_INDEX = b"\0\0\6\x08\x01\x1a\x02\x08\x01" + bytes(40) + b"\x57\xfb\x80\x8b\x24\x75\x47\xdb"
HDF5 = b"\x89HDF\r\n\x1a\n" + bytes(100)


def torch_bytes(obj):
    buffer = io.BytesIO()
    torch.save(obj, buffer)
    return buffer.getvalue()


def zip_of_text():
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr("notes.txt", "hello")
    return buffer.getvalue()


@pytest.mark.parametrize("write", [save, torch_bytes])
def test_a_file_cut_at_any_length(write):
    data = write({"w": torch.ones(3, 4)})
    for length in range(1, len(data)):
        with pytest.raises(lazyckpt.FormatError, match="<bytes>: truncated"):
            lazyckpt.open(data[:length])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (gzip.compress(b"anything at all", mtime=0), "unpacked, .*starts with.*anything"),
        (zstandard.compress(b"anything"), "unzstd"),
        (tarfile.TarInfo("model.pt").tobuf() + bytes(1024), "archive has no checkpoint.*model.pt"),
        (HDF5.replace(b"\r", b""), "text mode"),
        (HDF5, "HDF5 structure is damaged"),
        (b"MATLAB 7.3".ljust(512) + HDF5, "HDF5 structure is damaged"),
        (zip_bytes({"model.weights.h5": HDF5}), "HDF5 structure is damaged"),
        (BUNDLE_INDEX, "TensorFlow bundle"),
        (zip_of_text(), "archive has no checkpoint.*notes.txt"),
        (b'{"architectures": []}', "weight_map"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "starts with.*PNG"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_foreign_file(tmp_path, data, cause):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(lazyckpt.FormatError, match=f"model.safetensors: .*{cause}"):
        lazyckpt.open(tmp_path / "model.safetensors")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"ckpt-1.index": BUNDLE_INDEX, "ckpt-1.data-00000-of-00001": b"any floats"}, "TensorFlow bundle"),
        ({"saved_model.pb": b"\x08\x01\x12 and the graph"}, "TensorFlow bundle"),
    ],
)
def test_a_foreign_folder(tmp_path, files, cause):
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(tmp_path)
    (tmp_path / "last.pt").write_bytes(torch_bytes({"w": torch.ones(1)}))
    assert lazyckpt.open(tmp_path).format == "torch-zip"


@pytest.mark.parametrize("field", ["max_index_bytes", "max_tensors", "max_tensor_bytes", "max_file_bytes"])
def test_each_array_format_is_known_and_has_limits(field):
    for name, data in samples().items():
        assert name.startswith(lazyckpt.open(data, limits=lazyckpt.Limits(**{field: 10_000})).format)
        with pytest.raises(lazyckpt.LimitError, match=field):
            lazyckpt.open(data, limits=lazyckpt.Limits(**{field: 0}))


def test_the_content_decides_unless_a_format_is_demanded(tmp_path):
    path = tmp_path / "misnamed.safetensors"
    path.write_bytes(torch_bytes({}))
    assert lazyckpt.open(path).format == lazyckpt.open(path, format="torch-zip").format == "torch-zip"
    with pytest.raises(lazyckpt.FormatError, match="torch-zip, not safetensors"):
        lazyckpt.open(path, format="safetensors")


@pytest.mark.parametrize("write", [save, torch_bytes])
@pytest.mark.parametrize("field", ["max_index_bytes", "max_tensors", "max_tensor_bytes", "max_file_bytes"])
def test_limits(write, field):
    data = write({"a": torch.ones(3), "b": torch.ones(3)})
    with pytest.raises(lazyckpt.LimitError, match=rf"<bytes>: .*Limits\({field}="):
        lazyckpt.open(data, limits=lazyckpt.Limits(**{field: 1}))
    assert len(lazyckpt.open(data, limits=lazyckpt.Limits(**{field: 10_000}))) == 2
