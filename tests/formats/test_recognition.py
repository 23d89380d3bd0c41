import gzip
import io
import zipfile

import pytest
import torch
from safetensors.torch import save

import lazyckpt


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
        (gzip.compress(b"anything", mtime=0), "gzip"),
        (zip_of_text(), "zip file.*notes.txt"),
        (b'{"architectures": []}', "weight_map"),
        (b"\x89PNG\r\n\x1a\n" + bytes(50), "starts with.*PNG"),
    ],
)
def test_a_foreign_file(tmp_path, data, cause):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(lazyckpt.FormatError, match=f"model.safetensors: .*{cause}"):
        lazyckpt.open(tmp_path / "model.safetensors")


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
