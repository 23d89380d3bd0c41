"""Orbax checkpoints as tensorstore lays them out, and as Orbax itself saves and restores them."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import tensorstore

import lazyckpt
from tests.reference import assert_all_same, assert_same

RNG = np.random.default_rng(0)
ARRAYS = {
    "params.w": RNG.random((400, 300), np.float32),
    "params.mlp/b": RNG.random(7).astype(ml_dtypes.bfloat16),
    "stats.0": np.array(3),
}
LAYOUTS = pytest.mark.parametrize(("ocdbt", "zarr3"), [(False, False), (False, True), (True, False), (True, True)])


def write(folder, ocdbt=True, zarr3=False, more=(), is_complete=True):
    store = {"driver": "file", "path": f"{folder}/"}
    if ocdbt:  # with nodes so small that the tree has several levels
        store = {"driver": "ocdbt", "base": store, "config": {"max_decoded_node_bytes": 500}}
    with tensorstore.Transaction(atomic=ocdbt) as transaction:
        context = tensorstore.Context({"file_io_sync": False})
        for name, array in ARRAYS.items():
            spec = {"driver": "zarr3" if zarr3 else "zarr", "kvstore": store, "path": name}
            chunks = tensorstore.ChunkLayout(chunk_shape=[min(length, 100) for length in array.shape])
            options = {"dtype": array.dtype, "shape": array.shape, "chunk_layout": chunks, "context": context}
            tensorstore.open(spec, create=True, transaction=transaction, **options).result().write(array).result()
    leaves = {
        name: {
            "key_metadata": [{"key": key, "key_type": 2 - key.isdigit()} for key in name.split(".", 1)],
            "value_metadata": {"value_type": kind},
        }
        for name, kind in (dict.fromkeys(ARRAYS, "jax.Array") | dict(more)).items()
    }
    tree = {"use_ocdbt": ocdbt, "use_zarr3": zarr3, "store_array_data_equal_to_fill_value": is_complete}
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": leaves, **tree}))
    return folder


@LAYOUTS
def test_a_slice_reads_only_its_chunks(tmp_path, ocdbt, zarr3):
    checkpoint = lazyckpt.open(write(tmp_path, ocdbt, zarr3))
    assert_same(checkpoint["params.w"][110:120, 205:].numpy(), ARRAYS["params.w"][110:120, 205:])
    assert (checkpoint.format, checkpoint.stats.bytes_read < 50_000) == ("orbax", True)  # a chunk has 40,000
    assert_all_same(pickle.loads(pickle.dumps(checkpoint)).load(), ARRAYS)


@pytest.mark.parametrize("ocdbt", [False, True])
def test_on_s3(s3, tmp_path, ocdbt):
    checkpoint = lazyckpt.open(s3.put(write(tmp_path, ocdbt), "step"))
    assert_all_same(checkpoint.load(), ARRAYS)
    assert checkpoint.stats.bytes_read > ARRAYS["params.w"].nbytes / 2


def test_the_tree_and_what_is_not_an_array(tmp_path):
    write(tmp_path, more={"stats.1": "None", "stats.2": "Dict", "note": "string", "lost": "np.ndarray"})
    (tmp_path / "_strings.json").write_text('{"note": "hello"}')
    (tmp_path / "_CHECKPOINT_METADATA").write_text('{"metrics": {"loss": 0.5}}')
    checkpoint = lazyckpt.open(tmp_path)
    assert (checkpoint.tree["stats"][1:], checkpoint.tree["note"]) == ([None, {}], "hello")
    assert checkpoint.metadata == {"metrics": {"loss": 0.5}}
    with pytest.raises(lazyckpt.CheckpointError, match="'lost'.*does not have it"):
        checkpoint["lost"].numpy()


@pytest.mark.parametrize("is_complete", [False, True])
def test_an_absent_chunk_is_zeros_only_if_the_save_left_such_out(tmp_path, is_complete):
    (write(tmp_path, ocdbt=False, is_complete=is_complete) / "params.w" / "0.0").unlink()
    corner = lazyckpt.open(tmp_path)["params.w"][:2, :2]
    if is_complete:
        with pytest.raises(lazyckpt.FormatError, match="params.w/0.0 is missing"):
            corner.numpy()
    else:
        assert not corner.numpy().any()


def test_a_name_cannot_leave_the_folder(tmp_path):
    with pytest.raises(lazyckpt.FormatError, match="not within its folder"):
        lazyckpt.open(write(tmp_path, ocdbt=False, more={"a.b/../../c": "np.ndarray"}))


def test_an_unfinished_save_and_a_missing_package(tmp_path, monkeypatch):
    write(tmp_path)
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(ModuleNotFoundError, match=r"lazyckpt\[orbax\]"):
        lazyckpt.open(tmp_path)
    (tmp_path / "manifest.ocdbt").unlink()
    with pytest.raises(lazyckpt.FormatError, match="did not finish"):
        lazyckpt.open(tmp_path)


def test_a_forked_child_gets_an_error_where_tensorstore_would_abort(tmp_path, monkeypatch):
    checkpoint = lazyckpt.open(write(tmp_path))
    monkeypatch.setattr(os, "getpid", os.getppid)
    assert_all_same(checkpoint.load(), ARRAYS)
    with pytest.raises(lazyckpt.CheckpointError, match="before the fork"):
        lazyckpt.open(tmp_path)


def compare_with_orbax(folder):
    import jax

    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    import orbax.checkpoint as ocp
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    saved, wanted = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (("x", "y"), (None, ("x", "y"))))
    params = {"w": jax.device_put(ARRAYS["params.w"], saved), "mlp/b": ARRAYS["params.mlp/b"], "zero": np.zeros(3)}
    tree = {"params": params, "stats": (3, None, {}, [0.5]), "note": "hello"}
    for ocdbt, zarr3 in LAYOUTS.args[1]:
        checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_ocdbt=ocdbt, use_zarr3=zarr3))
        checkpointer.save(path := Path(folder) / f"{ocdbt}-{zarr3}", tree)
        checkpoint = lazyckpt.open(path)
        jax.tree.map(np.testing.assert_array_equal, lazyckpt.materialize(checkpoint.tree), checkpointer.restore(path))
        before = checkpoint.stats.bytes_read
        loaded = checkpoint.select("params.w").load("jax", device=wanted)["params.w"]
        assert loaded.sharding == wanted and checkpoint.stats.bytes_read - before < loaded.nbytes
        assert_same(np.asarray(loaded), ARRAYS["params.w"])
    with ocp.CheckpointManager(Path(folder) / "run") as manager:
        manager.save(100, args=ocp.args.StandardSave(params))
    with pytest.raises(lazyckpt.FormatError, match="100/default"):
        lazyckpt.open(Path(folder) / "run")
    assert_same(lazyckpt.open(Path(folder) / "run/100/default")["w"].numpy(), ARRAYS["params.w"])


@pytest.mark.slow
def test_what_orbax_itself_saves_and_a_load_with_a_sharding(tmp_path):
    """In a process of its own, since JAX's devices can be set only before it first runs."""
    pytest.importorskip("orbax")
    program = "import sys; from tests.formats.test_orbax import compare_with_orbax; compare_with_orbax(sys.argv[1])"
    subprocess.run([sys.executable, "-c", program, tmp_path], cwd=Path(__file__).parents[2], check=True)
