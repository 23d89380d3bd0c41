"""Making inputs with the reference libraries, and comparing with their results bit for bit."""

import pickle
import zipfile

import ml_dtypes
import numpy as np
import torch

PLAIN = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 float32 float64 complex64 complex128".split()  # noqa: SIM905
FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
NUMERIC = [*PLAIN, "bfloat16", *FLOAT8]
PACKED = ["complex32", "float4_e2m1fn_x2", "bits8", "bits16", "bits1x8", "bits2x4", "bits4x2"]


def random_tensor(shape, dtype):
    """Random bits, so that NaNs and subnormals occur."""
    dtype = getattr(torch, dtype)
    count = int(np.prod(shape)) * dtype.itemsize
    bits = torch.randint(0, 2 if dtype == torch.bool else 256, (count,), dtype=torch.uint8)
    return (bits.view(dtype) if count else torch.empty(0, dtype=dtype)).reshape(shape)


def bits(tensor):
    flat = tensor.detach().resolve_conj().resolve_neg().contiguous().reshape(-1)
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy().tobytes() if flat.numel() else b""


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return np.frombuffer(bits(tensor), getattr(ml_dtypes, name, name)).reshape(tensor.shape)


def assert_same(got, expected):
    """`got` is an array or a tensor. `expected` is the same kind, or a tensor."""
    if isinstance(got, np.ndarray):
        expected = as_numpy(expected) if isinstance(expected, torch.Tensor) else np.asarray(expected)
    assert (got.dtype, tuple(got.shape)) == (expected.dtype, tuple(expected.shape))
    if isinstance(got, np.ndarray):
        assert got.tobytes() == expected.tobytes()
    else:
        assert bits(got) == bits(expected)


def on_host(tensors):
    return {name: tensor.cpu() for name, tensor in dict(tensors).items()}


def assert_all_same(got, expected):
    assert list(got) == list(expected)
    for name in expected:
        assert_same(got[name], expected[name])


def assert_reads_as(checkpoint, expected):
    """Every way of reading gives these tensors."""
    assert_all_same(checkpoint.load(), expected)
    assert_all_same(checkpoint.load("torch"), expected)
    assert_all_same({name: tensor.numpy() for name, tensor in checkpoint.items()}, expected)
    assert_all_same({name: tensor.torch(copy=False) for name, tensor in checkpoint.items()}, expected)


def rezip(source, dest, change=lambda name, data: (name, data), compression=zipfile.ZIP_STORED, zip64=False):
    """A copy of a zip, as another tool would write it. `change` may drop a member by giving None."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(dest, "w", compression) as new:
        for member in old.namelist():
            if changed := change(member, old.read(member)):
                with new.open(changed[0], "w", force_zip64=zip64) as file:
                    file.write(changed[1])
    return dest


def zip_with_pickle(path, data, storages=None):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data if isinstance(data, bytes) else pickle.dumps(data, 2))
        for key, content in (storages or {}).items():
            archive.writestr(f"archive/data/{key}", content)
    return path


class Call:
    """Pickles as a call, for the forms that this build of torch does not write itself."""

    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced
