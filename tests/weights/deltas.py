"""Deltas written and applied as slime and vLLM do it, with numpy, zstandard and safetensors on whole tensors."""

import json
import zlib

import blake3
import numpy as np
import torch
import xxhash
import zstandard
from safetensors import safe_open
from safetensors.numpy import save as save_arrays
from safetensors.torch import save

INDEX = "model.safetensors.index.json"
CHECKSUMS = {
    "adler32": lambda data: f"{zlib.adler32(data):08x}",
    "xxh3-128": xxhash.xxh3_128_hexdigest,
    "blake3": lambda data: blake3.blake3(data.tobytes()).hexdigest(),
}


def bytes_of(tensor):
    return tensor.reshape(-1).contiguous().view(torch.uint8).numpy()


def same_bits(a, b):
    return (a.dtype, a.shape) == (b.dtype, b.shape) and np.array_equal(bytes_of(a), bytes_of(b))


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in expected if not same_bits(found[name], expected[name])] == []


def stepped(tensors, seed, share=0.1, frozen=()):
    """A copy in which some bytes are random, so that NaNs come and go too."""
    random, new = np.random.default_rng(seed), {}
    for name, tensor in tensors.items():
        data = bytes_of(tensor).copy()
        if name not in frozen and data.size:
            places = random.integers(0, data.size, 1 + int(share * data.size))
            data[places] ^= random.integers(1, 2 if tensor.dtype == torch.bool else 256, len(places), np.uint8)
        new[name] = torch.from_numpy(data).view(tensor.dtype).reshape(tensor.shape) if data.size else tensor
    return new


def change(old, new, encoding):
    if encoding == "xor":
        return (old ^ new).tobytes()
    places = np.flatnonzero(old != new).astype("<u4")
    return len(places).to_bytes(4, "little") + places.tobytes() + new[places].tobytes()


def slime_files(old, new, version, /, encoding="xor", checksum="adler32", frames=(), **fields):
    """The files of a folder, the index first. `frames` replaces the frames of some tensors."""
    names = [name for name in new if not same_bits(old[name], new[name])]
    metadata = {
        "version": f"{version:06}",
        "base_version": f"{version - 1:06}",
        "delta_encoding": encoding,
        "compression_format": "zstd",
        "checksum_format": checksum,
    }
    made = {name: zstandard.compress(change(bytes_of(old[name]), bytes_of(new[name]), encoding), 1) for name in names}
    made |= frames
    files, weight_map = {}, {}
    groups = [group for group in (names[::2], names[1::2]) if group]
    for n, group in enumerate(groups):
        file = f"model-{n:05}-of-{len(groups):05}.safetensors"
        digests = {name: CHECKSUMS[checksum](bytes_of(new[name])) for name in group}
        files[file] = save_arrays({name: np.frombuffer(made[name], np.uint8) for name in group}, digests)
        weight_map |= dict.fromkeys(group, file)
    return {INDEX: json.dumps({"metadata": metadata | fields, "weight_map": weight_map}).encode(), **files}


def write_slime(root, old, new, version, /, *args, **options):
    (folder := root / f"weight_v{version:06}").mkdir(parents=True)
    for name, data in slime_files(old, new, version, *args, **options).items():
        (folder / name).write_bytes(data)
    return folder


def sparse_file(old, new, index_type=torch.int32, edit=lambda tensors, entries: None):
    groups, entries = {}, []
    for name, tensor in new.items():
        width = tensor.element_size()
        differs = (bytes_of(old[name]) != bytes_of(tensor)).reshape(-1, width).any(axis=1)
        indices = np.flatnonzero(differs)
        if len(indices):
            values = torch.from_numpy(bytes_of(tensor).reshape(-1, width)[indices].ravel()).view(tensor.dtype)
            groups.setdefault(tensor.dtype, []).append((name, torch.from_numpy(indices).to(index_type), values))
    tensors = {}
    for n, group in enumerate(groups.values()):
        names, indices, values = zip(*group)
        tensors |= {f"{n}.indices": torch.cat(indices), f"{n}.values": torch.cat(values)}
        entries += [
            {"name": name, "shape": list(new[name].shape), "group": n, "count": len(each)}
            for name, each in zip(names, indices)
        ]
    edit(tensors, entries)
    return save(tensors, {"format": "sparse_disk/1", "patches": json.dumps(entries)})


def write_sparse(root, old, new, version, *args, **options):
    (path := root / f"patch-{version:012}.safetensors").write_bytes(sparse_file(old, new, *args, **options))
    return path


def apply_as_an_engine(tensors, folder):
    """New tensors, from an `xor` folder with `adler32`. Like slime, it takes every file that the folder has."""
    new = dict(tensors)
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "np") as file:
            for name in file.keys():  # noqa: SIM118
                mask = zstandard.decompress(file.get_tensor(name))  # which needs one frame that states its size
                data = bytes_of(tensors[name]) ^ np.frombuffer(mask, np.uint8)
                assert file.metadata()[name] == CHECKSUMS["adler32"](data)
                new[name] = torch.from_numpy(data).view(tensors[name].dtype).reshape(tensors[name].shape)
    return new
