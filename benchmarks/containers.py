"""Opening and loading Dense as HDF5, and as ONNX with external data, into arrays that have memory of their own."""

import shutil
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import onnx
from zlib_ng.zlib_ng import crc32

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race

Arrays = dict[str, np.ndarray]


def dense(count: int) -> Iterator[tuple[str, np.ndarray]]:
    """The bits of its first tensors as float16, which every reader here knows."""
    with lazyckpt.open(inputs.path("dense", "safetensors")) as checkpoint:
        for name in list(checkpoint)[:count]:
            yield name, checkpoint[name].numpy().view(np.float16)


def written(count: int) -> Path:
    """A folder with both files, which are written the first time."""
    if (folder := inputs.FOLDER / f"containers-{count}").exists():
        return folder
    shutil.rmtree(unfinished := folder.with_suffix(".part"), ignore_errors=True)
    unfinished.mkdir()
    graph = onnx.helper.make_graph([], "dense", [], [])
    with h5py.File(unfinished / "model.h5", "w") as file, (unfinished / "model.onnx_data").open("wb") as data:
        for name, array in dense(count):
            file[name] = array
            tensor = graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT16, dims=array.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in {"location": "model.onnx_data", "offset": data.tell(), "length": array.nbytes}.items():
                tensor.external_data.add(key=key, value=str(value))
            data.write(array.data)
    onnx.save(onnx.helper.make_model(graph), unfinished / "model.onnx")
    return unfinished.rename(folder)


def digest(arrays: Arrays) -> dict[str, tuple[object, ...]]:
    return {name: (array.shape, array.dtype, crc32(array)) for name, array in arrays.items()}


def with_lazyckpt(path: str) -> Arrays:
    with lazyckpt.open(path, mmap=False) as checkpoint:
        return checkpoint.load()


def with_h5py(path: str) -> Arrays:
    with h5py.File(path) as file:
        return {name: dataset[()] for name, dataset in file.items()}


def with_onnx(path: str) -> Arrays:
    """Straight from the data's file, which is faster than loading the data into the model first."""
    model, folder = onnx.load(path, load_external_data=False), str(Path(path).parent)
    return {tensor.name: onnx.numpy_helper.to_array(tensor, folder) for tensor in model.graph.initializer}


def with_ztensor(path: str) -> Arrays:
    """It hands out views of the file, which are not read until they are touched."""
    import ztensor

    with ztensor.open(path) as source:
        return {tensor.name: np.from_dlpack(tensor).copy() for tensor in source.values()}


def ztensor_refuses(path: str) -> str | None:
    try:
        with_ztensor(path)
    except Exception as error:  # it may be absent, or not read this form
        return str(error)
    return None


def run(turns: int, count: int = len(inputs.dense_shapes())) -> None:
    folder, expected = written(count), digest(dict(dense(count)))
    formats: list[tuple[str, str, str, str, Callable[[str], Arrays]]] = [
        ("HDF5", "model.h5", "model.h5", "h5py", with_h5py),
        ("ONNX", "model.onnx", "model.onnx_data", "onnx", with_onnx),
    ]
    for format, file, data, peer, with_peer in formats:
        path, readers = str(folder / file), {"lazyckpt": with_lazyckpt, peer: with_peer}
        if not (refusal := ztensor_refuses(path)):
            readers["ztensor, copied"] = with_ztensor
        inputs.warm(folder / data)
        entrants = [Entrant(name, partial(read, path)) for name, read in readers.items()]
        room = (folder / data).stat().st_size * 4 // 3
        race(f"Open and load Dense as {format}, warm", entrants, lambda got: digest(got) == expected, turns, room)
        if refusal:
            print(f"\nztensor did not run: {refusal}")
