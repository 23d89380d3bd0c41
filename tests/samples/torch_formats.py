"""Small valid files of the formats that are built on pickle."""

import argparse
import collections
import io
import pickle
import struct
import tarfile
import tempfile
import warnings
from pathlib import Path

import numpy as np
import torch

#: It is stored, since newer releases of torch cannot write TorchScript.
SCRIPTED_LINEAR = Path(__file__).parent / "torchscript" / "linear.pt"


def state():
    base = torch.arange(12.0).reshape(3, 4)
    return {
        "model": collections.OrderedDict(weight=torch.nn.Parameter(base), column=base[:, 1], half=base.bfloat16()),
        "sparse": torch.eye(3).to_sparse(),
        "steps": [3, torch.tensor(7), np.arange(3), np.float32(0.5)],
        "args": argparse.Namespace(rate=0.1, size=torch.Size([2]), device=torch.device("cpu")),
    }


def saved(obj, **options):
    buffer = io.BytesIO()
    torch.save(obj, buffer, **options)
    return buffer.getvalue()


def legacy(obj, protocol=2):
    return saved(obj, _use_new_zipfile_serialization=False, pickle_protocol=protocol)


class Key(str):
    """Pickles as a persistent id."""


def with_keys(obj):
    class Pickler(pickle.Pickler):
        def persistent_id(self, obj):
            return str.__str__(obj) if type(obj) is Key else None

    buffer = io.BytesIO()
    Pickler(buffer, 2).dump(obj)
    return buffer.getvalue()


def tar(tree, storages, tensors, views=()):
    """A file of torch 0.1, which no later version writes.

    `storages` maps keys to flat tensors, and `tensors` to (storage key, shape, strides, offset). `tree` is a
    pickle, or a structure with a `Key` for each of them.
    """

    def dump(obj):
        return pickle.dumps(obj, 2)

    stored, table = [dump(len(storages))], [dump(len(tensors))]
    for key, values in storages.items():
        kind = getattr(torch, values.type().removeprefix("torch.").replace("Tensor", "Storage"))
        stored += [dump((key, "cpu", kind)), struct.pack("<q", values.numel()), values.numpy().tobytes()]
    for key, (storage, shape, strides, offset) in tensors.items():
        sizes = struct.pack(f"<iI{2 * len(shape) + 1}q", len(shape), 0xDEADBEEF, *shape, *strides, offset)
        table += [dump((key, storage, torch.FloatTensor)), sizes]
    members = {
        "sys_info": dump({"protocol_version": 1000, "little_endian": True, "type_sizes": {"long": 4}}),
        "pickle": tree if isinstance(tree, bytes) else with_keys(tree),
        "tensors": b"".join(table),
        "storages": b"".join([*stored, dump(list(views))]),
    }
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:", format=tarfile.PAX_FORMAT) as archive:
        for name, data in members.items():
            header = tarfile.TarInfo(name)
            header.size, header.mtime = len(data), 1.5  # a fraction, so that it gets a PAX record as real ones do
            archive.addfile(header, io.BytesIO(data))
    return buffer.getvalue()


def small_tar():
    tensors = {
        10: (1, (3, 4), (4, 1), 0),
        11: (1, (4, 3), (1, 4), 0),
        12: (3, (2,), (2,), 1),
        2**40: (2, (3,), (1,), 0),
    }
    tree = {"w": Key(10), "t": Key(11), "on_view": Key(12), "more": [Key(2**40), Key(10), "text"]}
    return tar(tree, {1: torch.arange(12.0), 2: torch.arange(3)}, tensors, [(3, 1, 4, 6)])


def distributed(obj):
    """The files of a folder."""
    from torch.distributed.checkpoint import save

    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        save(obj, checkpoint_id=folder, no_dist=True)
        return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def samples() -> dict[str, bytes]:
    arrays = {
        "large": np.arange(100.0, dtype="f4").reshape(10, 10),
        "fortran": np.asfortranarray(np.arange(6).reshape(2, 3)),
        "fields": np.zeros(2, [("a", ">i2"), ("when", "M8[s]")]),
        "plain": [{1, 2}, (None, 2.5), collections.deque("a"), np.str_("é")],
    }
    return {
        "torch-zip": saved(state()),
        "torch-legacy": legacy(state()),
        "torch-tar": small_tar(),
        "torchscript": SCRIPTED_LINEAR.read_bytes(),
        "pickle-0": pickle.dumps(arrays, 0),
        "pickle-2": pickle.dumps(arrays, 2),
        "pickle-5": pickle.dumps(arrays, 5),
        "pickle-tensors": pickle.dumps({"w": torch.arange(6.0).reshape(2, 3).T}, 4),
    }
