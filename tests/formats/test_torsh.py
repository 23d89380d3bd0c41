import json
import pickle

import numpy as np
import pytest
import torch
from safetensors.numpy import save

import lazyckpt
from tests.reference import assert_all_same, assert_reads_as, assert_same
from tests.samples.other_formats import TORSH_METADATA, torsh_binary, torsh_state

TENSORS = {
    "fc.weight": np.arange(600, dtype="f4").reshape(2, 300) / 7,
    "権重": np.array([-0.0, 3.4028235e38, 1e-45, 0.1], "f4"),
    "scalar": np.array(2, "f4"),
    "empty": np.empty((0, 5_000_000_000), "f4"),
    "251": np.ones(251, "f4"),
}
CONFIG = {"epochs": 100, "betas": [0.9, 0.999], "amsgrad": True, "optimizer": "adam"}


def one_tensor(data, shape):
    return b'{"parameters": {"w": {"shape": [%d], "dtype": "f32", "data": %b}}}' % (shape, data)


@pytest.mark.parametrize(
    ("data", "config"),
    [(torsh_binary(TENSORS), {}), (json.dumps(torsh_state(TENSORS, CONFIG), indent=2).encode(), CONFIG)],
    ids=["binary", "json"],
)
def test_names_values_and_metadata(tmp_path, data, config):
    (tmp_path / "state").write_bytes(data)
    checkpoint = lazyckpt.open(tmp_path / "state")
    assert_reads_as(checkpoint, {name: torch.from_numpy(array) for name, array in TENSORS.items()})
    assert (checkpoint.format, list(checkpoint.tree)) == ("torsh", list(TENSORS))
    assert checkpoint.metadata == {**TORSH_METADATA, "config": config}
    assert [tensor.requires_grad for tensor in checkpoint.values()] == [True, False, False, True, False]
    pickled = pickle.dumps(checkpoint["fc.weight"])
    assert len(pickled) < 2000
    assert_same(pickle.loads(pickled).numpy(), TENSORS["fc.weight"])


def test_the_safetensors_form():
    texts = {"torsh_metadata": json.dumps(TORSH_METADATA), "torsh_config": json.dumps(CONFIG)}
    data = save({"w": TENSORS["fc.weight"]}, texts)
    assert lazyckpt.open(data).metadata == texts
    checkpoint = lazyckpt.open(data, format="torsh")
    assert (checkpoint.format, checkpoint.metadata) == ("torsh", {**TORSH_METADATA, "config": CONFIG})
    assert_same(checkpoint["w"].numpy(), TENSORS["fc.weight"])


def test_a_binary_file_is_not_taken_for_another_format():
    """Its first two bytes are a count and a length, which may spell the start of a pickle or of JSON."""
    for count in [*range(130), 251]:
        for length in (2, 5, 34, 46, 600):
            tensors = {"n" * length if n == 0 else str(n): np.ones(1, "f4") for n in range(count)}
            assert list(lazyckpt.open(torsh_binary(tensors))) == list(tensors)


def test_a_binary_config_is_not_guessed():
    config = b"\x02\x06epochs\xc8\x09optimizer\x04adam"
    checkpoint = lazyckpt.open(torsh_binary(TENSORS, config))
    assert_all_same(checkpoint.load(), TENSORS)
    assert checkpoint.metadata == {**TORSH_METADATA, "config_hex": config.hex()}
    # The space in this name is also the count of the bytes that follow it.
    unclear = {**TORSH_METADATA, "architecture": "a " + "b" * 32}
    assert list(lazyckpt.open(torsh_binary(TENSORS, config, unclear)).metadata) == list(TORSH_METADATA)[2:]
    assert "cut short" in lazyckpt.verify(lazyckpt.open(torsh_binary(TENSORS, config)[:-3])).problems[0]


@pytest.mark.parametrize("tensors", [TENSORS, {}], ids=["tensors", "none"])
@pytest.mark.parametrize("created_at", ["last Tuesday", "2025-01-02T03:04:05.123456789+00:00"])
def test_metadata_is_found_by_its_layout_and_not_by_a_date(tensors, created_at):
    config = b"\x01\x05start\x142020-01-01T00:00:00Z"
    metadata = {**TORSH_METADATA, "created_at": created_at, "tags": ["", "t" * 300, "2021-01-01T00:00:00Z"]}
    assert lazyckpt.open(torsh_binary(tensors, config, metadata)).metadata == {**metadata, "config_hex": config.hex()}
    assert lazyckpt.open(torsh_binary(tensors, metadata=metadata)).metadata == {**metadata, "config": {}}


def test_a_row_of_a_large_tensor_costs_little(tmp_path):
    array = np.arange(1 << 24, dtype="f4").reshape(4096, 4096)
    (tmp_path / "state").write_bytes(torsh_binary({"w": array, "b": array[0]}))
    checkpoint = lazyckpt.open(tmp_path / "state")
    assert_same(checkpoint["w"][3000].numpy(), array[3000])
    assert checkpoint.stats.bytes_read < 100_000


def test_small_tensors_do_not_cost_a_request_each():
    checkpoint = lazyckpt.open(torsh_binary({str(n): np.ones(200, "f4") for n in range(2000)}))
    assert len(checkpoint) == 2000
    assert checkpoint.stats.requests < 20


def test_the_shortest_decimals_give_the_same_bits():
    bits = np.random.default_rng(0).integers(0, 2**32, 200_000, np.uint32)
    bits[:2] = 0x15AE43FD, 0x95AE43FD  # by way of a double, 7.038531e-26 becomes its neighbour
    values = bits.view("f4")[np.isfinite(bits.view("f4"))]
    data = one_tensor(b"[%b]" % b",".join(values.astype("S32")), len(values))
    assert_same(lazyckpt.open(data)["w"].numpy(), values)


def test_null_is_nan_and_verify_says_so():
    checkpoint = lazyckpt.open(one_tensor(b"[1, null]", 2))
    assert np.isnan(checkpoint["w"].numpy()).tolist() == [False, True]
    assert "'w' has 1 nulls" in lazyckpt.verify(checkpoint).problems[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("order", [1, -1])
def test_json_as_other_programs_save_it(encoding, order):
    state = dict(list(torsh_state(TENSORS, CONFIG).items())[::order])
    text = json.dumps(state, indent="\t", ensure_ascii=False).replace("\n", "\r\n")
    assert_all_same(lazyckpt.open(text.encode(encoding)).load(), TENSORS)


def test_a_shard_index_with_like_keys_and_pythons_floats_stays_one(tmp_path):
    (tmp_path / "shard").write_bytes(torsh_binary(TENSORS))
    index = {"metadata": {"parameters": 7, "loss": float("inf"), "note": "x" * 1000}, "weight_map": {"scalar": "shard"}}
    (tmp_path / "index.json").write_text(json.dumps(index))
    assert lazyckpt.open(tmp_path / "index.json")["scalar"].numpy() == 2


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (one_tensor(b"[1]", 2**40), "'w'.*1 values"),
        (one_tensor(b"[1]", -1), "'w'.*shape"),
        (one_tensor(b"[[1], [2]]", 2), "'w'.*flat list"),
        (one_tensor(b'["1"]', 1), "'w'.*flat list"),
        (one_tensor(b"\n[NaN]", 1), r"line 2, near .*\[NaN\]"),
        (one_tensor(b"7", 1), "'w'.*not a list"),
        (one_tensor(b"[1e39]", 1), "'w'.*too large"),
        (one_tensor(b"[1]", 1).replace(b"f32", b"f64"), "'w'.*only f32"),
        (one_tensor(b"[1]", 1)[:-4], "ToRSh JSON.*truncated"),
        (torsh_binary(TENSORS)[:1000], "'fc.weight'.*truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_names_the_cause(data, cause):
    with pytest.raises(lazyckpt.FormatError, match=f"<bytes>: .*{cause}"):
        lazyckpt.open(data)


def test_the_depth_of_a_config_is_limited():
    data = json.dumps(torsh_state({}, {"deep": [[[[[1]]]]]})).encode()
    assert lazyckpt.open(data).metadata["config"] == {"deep": [[[[[1]]]]]}
    with pytest.raises(lazyckpt.LimitError, match="max_depth=4"):
        lazyckpt.open(data, limits=lazyckpt.Limits(max_depth=4))
