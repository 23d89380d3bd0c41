import json

import numpy as np
import pytest
import torch
from safetensors import safe_open

import lazyckpt
from tests.formats.test_torsh import CONFIG, TENSORS
from tests.reference import assert_all_same, assert_same
from tests.samples.other_formats import TORSH_METADATA, torsh_binary, torsh_state


def test_binary_is_the_layout_to_the_byte(tmp_path):
    source = lazyckpt.open(json.dumps(torsh_state(TENSORS, CONFIG)).encode())
    with pytest.warns(UserWarning, match="no place for the metadata 'config'"):
        lazyckpt.save(source, tmp_path / "state.bin", format="torsh", metadata=source.metadata)
    assert (tmp_path / "state.bin").read_bytes() == torsh_binary(TENSORS)


@pytest.mark.parametrize("tensors", [TENSORS, {}])
def test_json_has_every_field(tmp_path, tensors):
    source = lazyckpt.open(torsh_binary(tensors))
    lazyckpt.save(source, tmp_path / "state.json", metadata={**TORSH_METADATA, "config": CONFIG})
    written = json.loads((tmp_path / "state.json").read_bytes())
    for tensor in written["parameters"].values():
        tensor.update(data=np.array(tensor["data"], "f4").tolist(), shape=tuple(tensor["shape"]))
    assert written == torsh_state(tensors, CONFIG)
    assert_all_same(lazyckpt.open(tmp_path / "state.json").load(), tensors)


def test_json_keeps_every_bit_for_a_reader_of_doubles(tmp_path):
    bits = np.random.default_rng(1).integers(0, 2**32, 100_000, np.uint32)
    bits[0] = 0x15AE43FD
    values = bits.view("f4")[np.isfinite(bits.view("f4"))]
    lazyckpt.save({"w": values}, tmp_path / "state.json")
    written = json.loads((tmp_path / "state.json").read_bytes())
    assert_same(np.array(written["parameters"]["w"]["data"], "f4"), values)
    assert list(written["metadata"]) == list(TORSH_METADATA)


def test_safetensors_carries_both_texts_and_passes_them_on(tmp_path):
    path, metadata = tmp_path / "state.safetensors", {**TORSH_METADATA, "config": CONFIG}
    lazyckpt.save({"w": torch.ones(2).half()}, path, format="torsh", dtype="float32", metadata=metadata)
    with safe_open(path, "np") as file:
        assert_same(file.get_tensor("w"), np.ones(2, "f4"))
        assert [json.loads(file.metadata()[f"torsh_{key}"]) for key in ("metadata", "config")] == [
            TORSH_METADATA,
            CONFIG,
        ]
    source = lazyckpt.open(path)
    lazyckpt.save(source, tmp_path / "state.json", metadata=source.metadata)
    assert lazyckpt.open(tmp_path / "state.json").metadata == metadata


@pytest.mark.parametrize(
    ("tensor", "metadata", "cause"),
    [
        (np.ones(2, "f8"), {}, "'w' is float64"),
        (np.array([1, np.inf], "f4"), {}, "'w' has NaN or infinite"),
        (np.ones(2, "f4"), {"config": {"nested": {}}}, "config value 'nested'"),
        (np.ones(2, "f4"), {"version": 2}, "version must be text"),
    ],
)
def test_what_it_cannot_hold_leaves_no_file(tmp_path, tensor, metadata, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        lazyckpt.save({"w": tensor}, tmp_path / "state.json", metadata=metadata)
    assert not list(tmp_path.iterdir())
