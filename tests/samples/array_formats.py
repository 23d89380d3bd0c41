"""Small npy, npz, metatensor, zarr and GGUF files, each made by its own library."""

import io
import tempfile
import zipfile
from pathlib import Path

import gguf
import metatensor
import numpy as np
import zarr
from metatensor import Labels, TensorBlock, TensorMap


def npy_bytes(array, version=None):
    buffer = io.BytesIO()
    np.lib.format.write_array(buffer, np.asanyarray(array), version)
    return buffer.getvalue()


def npz_bytes(arrays, compressed=False):
    buffer = io.BytesIO()
    (np.savez_compressed if compressed else np.savez)(buffer, **arrays)
    return buffer.getvalue()


def zip_bytes(members, compression=zipfile.ZIP_STORED):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return buffer.getvalue()


def zipped_folder(folder, top="", compression=zipfile.ZIP_STORED):
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return zip_bytes({top + path.relative_to(folder).as_posix(): path.read_bytes() for path in files}, compression)


def tensor_block(rows=2, dtype="float64", gradients=True, columns=2):
    properties, xyz = Labels.range("n", columns), Labels.range("xyz", 3)

    def block(samples, components):
        shape = (len(samples), *map(len, components), columns)
        values = (np.arange(np.prod(shape)) + rows).reshape(shape).astype(dtype)
        return TensorBlock(values, samples, components, properties)

    made = block(Labels(["system", "atom"], np.arange(2 * rows).reshape(rows, 2)), [xyz])
    if gradients:
        gradient = block(Labels.range("sample", rows), [Labels.range("d", 2), xyz])
        gradient.add_gradient("values", block(Labels.range("sample", rows), [Labels.range("d", 2), xyz]))
        made.add_gradient("cell size", gradient)
    return made


def tensor_map(keys=((0, 1), (0, 6), (1, 1), (2, 8)), **options):
    labels = Labels(["l", "z"], np.array(keys, np.int32).reshape(-1, 2))
    made = TensorMap(labels, [tensor_block(n + 1, **options) for n in range(len(keys))])
    made.set_info("unit", "Å")
    return made


def metatensor_bytes(obj):
    return bytes(metatensor.io.save_buffer(obj))


def write_gguf(path, tensors, metadata=lambda writer: None, **options):
    """A tensor is an array, or its stored bytes and their type."""
    writer = gguf.GGUFWriter(path, "llama", **options)
    metadata(writer)
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def samples():
    matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
    table = np.zeros(2, [("id", ">i2"), ("xy", "<f4", (2,)), ("tag", "U2"), ("when", "M8[D]")])
    arrays = {"w": matrix, "t": np.asfortranarray(matrix), "table": table}
    q8 = gguf.GGMLQuantizationType.Q8_0
    tensors = {"w": matrix, "q": (gguf.quantize(np.arange(64, dtype=np.float32).reshape(2, 32), q8), q8)}

    def describe(writer):
        writer.add_array("tokens", ["a", "bc"])
        writer.add_array("grid", [[1, 2], [3]])

    block = TensorBlock(matrix, Labels.range("s", 3), [], Labels.range("p", 4))
    block.add_gradient("g", TensorBlock(matrix[:1], Labels.range("sample", 1), [], Labels.range("p", 4)))
    found = {
        "npy": npy_bytes(matrix),
        "npy-structured": npy_bytes(table),
        "npz": npz_bytes(arrays),
        "npz-deflated": npz_bytes(arrays, compressed=True),
        "metatensor-map": metatensor_bytes(tensor_map([(0, 1)], gradients=False)),
        "metatensor-block": metatensor_bytes(block),
        "metatensor-labels": metatensor_bytes(Labels.range("n", 3)),
    }
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for order in gguf.GGUFEndian:
            path = write_gguf(folder / "model.gguf", tensors, describe, endianess=order)
            found[f"gguf-{order.name.lower()}-endian"] = path.read_bytes()
        zarr.create_group(folder / "2", zarr_format=2).create_array("w", data=matrix, attributes={"step": 1})
        zarr.create_array(folder / "3", data=matrix, chunks=(2, 4), shards=(4, 4))
        for document in [*folder.rglob(".z*"), *folder.rglob("zarr.json")]:
            document.write_text("".join(document.read_text().split()))  # fewer bytes to try one by one
        found |= {f"zarr{version}-zipped": zipped_folder(folder / version) for version in "23"}
    return found


def assert_same_object(got, expected):
    """Two of metatensor's maps, blocks or labels."""
    assert type(got) is type(expected)
    assert metatensor_bytes(got) == metatensor_bytes(expected)
