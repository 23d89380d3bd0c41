"""HDF5 and Orbax checkpoints that are as small as can be. h5py and tensorstore write the containers."""

import io
import json

import h5py
import numpy as np
import tensorstore


def hdf5(version):
    """The earliest version of the format has no checksums, so that damage reaches further into the library."""
    with h5py.File(buffer := io.BytesIO(), "w", libver=version, meta_block_size=64) as file:
        file["w"] = np.arange(3, dtype=">f4")
        file.create_dataset("c", data=np.arange(3, dtype="i2"), chunks=(2,), compression="gzip", shuffle=True)
        if version == "latest":
            file["link"] = h5py.SoftLink("/w")
            file.attrs["by"] = np.bytes_("us")
    return buffer.getvalue()


def orbax(use_ocdbt):
    def leaf(*keys):
        path = [{"key": key, "key_type": 1 if key.isdigit() else 2} for key in keys]
        return {"key_metadata": path, "value_metadata": {"value_type": "jax.Array"}}

    tree = {"tree_metadata": {"": leaf("w", "0")}, "store_array_data_equal_to_fill_value": True}
    array = {"chunks": [2], "compressor": None, "dtype": "|u1", "fill_value": None, "filters": None, "order": "C"}
    files = {
        "w.0/.zarray": json.dumps(array | {"shape": [3], "zarr_format": 2}).encode(),
        "w.0/0": b"ab",
        "w.0/1": b"c.",
    }
    if use_ocdbt:
        config = {"max_inline_value_bytes": 2}
        store = tensorstore.KvStore.open({"driver": "ocdbt", "base": "memory://", "config": config}).result()
        with tensorstore.Transaction(atomic=True) as transaction:
            for key, data in files.items():
                store.with_transaction(transaction)[key] = data
        files = {key.decode(): store.base[key] for key in store.base.list().result()}
    return {"_METADATA": json.dumps(tree, separators=",:").encode(), **files}


def samples():
    return {
        "hdf5-earliest": hdf5("earliest"),
        "hdf5-latest": hdf5("latest"),
        "orbax-plain": orbax(False),
        "orbax-ocdbt": orbax(True),
    }
