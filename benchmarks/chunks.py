"""Reading zarr stores beside zarr-python, from the page cache and from the shaped S3 endpoint."""

import asyncio
import shutil
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import zarr
from zarr.core.sync import sync

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, race
from benchmarks.remote import BUCKET, shaped

#: The number of arrays, their shape, and how they are stored. All are float32, and zstd is zarr's default.
STORES: dict[str, tuple[int, tuple[int, int], dict[str, Any]]] = {
    "sharded": (16, (2048, 1024), {"chunks": (256, 1024), "shards": (2048, 1024)}),
    "tiled": (2, (4096, 4096), {"chunks": (512, 512)}),
    "uncompressed": (8, (4096, 1024), {"chunks": (1024, 1024), "compressors": None}),
    "small": (200, (64, 64), {"chunks": (64, 64)}),
}
ROOM = 512 << 20
_CONCURRENCY = 64  # zarr's default of 10 leaves a distant store idle


def written(store: str) -> dict[str, np.ndarray]:
    """The arrays of a store, which is written the first time."""
    count, shape, layout = STORES[store]
    rng = np.random.default_rng(0)
    # Weights that were trained in half precision, so that there is something to compress.
    arrays = {f"w{n:03}": rng.standard_normal(shape, np.float32).astype("f2").astype("f4") for n in range(count)}
    if not (path := inputs.FOLDER / f"{store}.zarr").exists():
        shutil.rmtree(unfinished := path.with_suffix(".part"), ignore_errors=True)
        root = zarr.create_group(unfinished)
        for name, array in arrays.items():
            root.create_array(name, data=array, **layout)
        unfinished.rename(path)
    return arrays


def with_lazyckpt(source: str) -> dict[str, np.ndarray]:
    with lazyckpt.open(source) as checkpoint:
        return checkpoint.load()


def with_zarr(source: str) -> dict[str, np.ndarray]:
    """All arrays at once through its asynchronous interface, which is its fastest."""

    async def load() -> dict[str, np.ndarray]:
        options = {"skip_instance_cache": True, "config_kwargs": {"max_pool_connections": _CONCURRENCY}}
        root = await zarr.api.asynchronous.open_group(
            source, mode="r", storage_options=options if "://" in source else None
        )
        arrays = {name: array async for name, array in root.arrays()}
        return dict(zip(arrays, await asyncio.gather(*(array.getitem(...) for array in arrays.values()))))

    with zarr.config.set({"async.concurrency": _CONCURRENCY}):
        return sync(load())


def equals(expected: dict[str, np.ndarray]) -> Callable[[dict[str, np.ndarray]], bool]:
    return lambda got: got.keys() == expected.keys() and all(np.array_equal(got[n], expected[n]) for n in got)


def run(turns: int) -> None:
    for store in STORES:
        check = equals(written(store))
        with shaped():
            places = {"warm": str(inputs.FOLDER / f"{store}.zarr"), "from S3, shaped": f"s3://{BUCKET}/{store}.zarr"}
            for where, source in places.items():
                entrants = [
                    Entrant("lazyckpt", partial(with_lazyckpt, source)),
                    Entrant("zarr-python", partial(with_zarr, source)),
                ]
                race(f"Open and load the {store} zarr store, {where}", entrants, check, turns, ROOM)
