import hashlib
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

import lazyckpt
from lazyckpt._formats.pt_loader import listed_tensors
from tests.reference import assert_all_same, assert_reads_as, assert_same

TENSORS = {"0": np.arange(12, dtype="f4").reshape(3, 4), "1e5": np.ones(2, "f4"), "yes": np.array(7, "f4")}


def export(folder, tensors=TENSORS, extra="objects: [net.Model]\n"):
    """As pt-loader 0.1.2 writes it."""
    save_file(tensors, folder / "model.safetensors")
    text = "format_version: 1\nsource_file: in.pt\nsource_sha256: 12e3\nsafetensors_file: model.safetensors\n"
    text += f"tensor_count: {len(tensors)}\ntotal_tensor_bytes: {sum(array.nbytes for array in tensors.values())}\n"
    text += extra + "tensors:\n"
    for name, array in tensors.items():
        digest = hashlib.sha256(array.tobytes()).hexdigest()
        text += f"- name: {name}\n  dtype: F32\n  shape: {list(array.shape)}\n  sha256: {digest}\n"
    (folder / "model.yaml").write_text(text)
    return folder / "model.yaml"


def damage(folder):
    with open(folder / "model.safetensors", "r+b") as file:
        file.seek(-1, 2)
        file.write(b"\x11")


@pytest.mark.parametrize("roots", [None, ["model", "ema"]])
def test_an_export_from_pt_loader(tmp_path, saved, roots):
    pt_loader = pytest.importorskip("pt_loader")
    model = {"w": torch.randn(3, 4), "half": torch.randn(3).half(), "model.ids": torch.arange(3)}
    path = saved({"model": model, "ema": {"w": model["w"] * 2}, "name": "yes", "lr": 1e-5} if roots else model)
    reference = pt_loader.PtCheckpoint.load(path, state_dict_root_keys=roots)
    reference.export("out.safetensors", dir=tmp_path)
    checkpoint, expected = lazyckpt.open(tmp_path / "out.yaml"), reference.state_dict(backend="torch")
    assert set(checkpoint) == set(checkpoint.tree) == set(expected)
    assert_reads_as(checkpoint, {name: expected[name] for name in checkpoint})
    assert checkpoint.metadata["metadata"] == reference.metadata()["metadata"]
    assert checkpoint.metadata["source_sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()
    assert lazyckpt.verify(checkpoint).checked == len(expected)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_older_variant_however_it_was_saved(tmp_path, encoding):
    path = export(tmp_path, extra="metadata: {a: yes, b: 1e-5, c: 010, d: '3', e: ~, f: 0x0a}\nobjects: [net.Model]\n")
    text = "# checked\n" * 80 + "---\n" + path.read_text()
    path.write_bytes(text.replace("\n", "\r\n").encode(encoding))
    checkpoint = lazyckpt.open(path)
    assert_all_same(checkpoint.load(), TENSORS)
    assert (checkpoint.format, checkpoint.globals) == ("pt-loader", ("net.Model",))
    assert checkpoint.metadata["source_sha256"] == "12e3"
    assert checkpoint.metadata["metadata"] == {"a": "yes", "b": 1e-5, "c": 10, "d": "3", "e": None, "f": "0x0a"}
    listed = listed_tensors(path.read_bytes(), lazyckpt.Limits())["0"]
    assert (listed.dtype.name, listed.shape) == ("float32", (3, 4))
    assert listed.sha256 == hashlib.sha256(TENSORS["0"].tobytes()).hexdigest()


@pytest.mark.parametrize(
    "read",
    [
        lambda tensor: tensor.numpy(),
        lambda tensor: tensor.T.torch(copy=False),
        lambda tensor: tensor[::-1].torch(dtype="bfloat16"),
        lambda tensor: tensor.raw(),
        lambda tensor: pickle.loads(pickle.dumps(tensor)).numpy(),
        lambda tensor: [tensor[row : row + 500].numpy(copy=True) for row in range(0, 3000, 500)],
    ],
)
def test_damage_shows_when_a_tensor_is_read_whole(tmp_path, read):
    array = np.arange(3_000_000, dtype="f4").reshape(3000, 1000)
    path = export(tmp_path, {"a": array[0], "w": array})
    read(lazyckpt.open(path)["w"])
    damage(tmp_path)
    checkpoint = lazyckpt.open(path)
    assert_same(checkpoint["w"][5].numpy(), array[5])
    for _ in range(2):
        with pytest.raises(lazyckpt.IntegrityError, match="model.safetensors: tensor 'w': its sha256"):
            read(checkpoint["w"])
    assert_same(checkpoint["a"].numpy(), array[0])


def test_no_thread_or_writer_gets_damaged_values(tmp_path):
    path = export(tmp_path, {"w": np.ones(6_000_000, "f4")})
    damage(tmp_path)
    tensor = lazyckpt.open(path)["w"]
    with ThreadPoolExecutor(4) as pool:
        errors = [type(future.exception()) for future in [pool.submit(tensor.numpy) for _ in range(4)]]
    assert errors == [lazyckpt.IntegrityError] * 4
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.save(lazyckpt.open(path), tmp_path / "copy.safetensors")
    assert list(lazyckpt.verify(path).damaged) == ["w"]


def test_a_row_of_a_large_tensor_costs_little(tmp_path):
    array = np.arange(1 << 24, dtype="f4").reshape(4096, 4096)
    checkpoint = lazyckpt.open(export(tmp_path, {"w": array}))
    assert_same(checkpoint["w"][3000].numpy(), array[3000])
    assert checkpoint.stats.bytes_read < 100_000


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("model.safetensors", "../model.safetensors", "not within its folder"),
        ("model.safetensors", "/etc/hostname", "not within its folder"),
        ("model.safetensors", "file://model.safetensors", "not within its folder"),
        ("model.safetensors", "model.yaml", "manifest itself"),
        ("model.safetensors", "''", "names no file"),
        ("format_version: 1", "format_version: 2", "format_version 2"),
        ("tensor_count: 3", "tensor_count: 4", "cut short or edited"),
        ("[3, 4]", "[4, 3]", r"'0'.*\(4, 3\).*\(3, 4\)"),
        ("[3, 4]", f"[{2**62}, 4]", "'0'.*overflows"),
        ("name: yes", "name: no", "'no'.*does not hold it"),
        ("name: yes", "name: 0", "'0'.*twice"),
        ("  sha256: ", "  sha256: x", "'0'.*64 hex digits"),
        ("[net.Model]", "[net.Model", "not a valid manifest.*line"),
        ("objects: [net.Model]", "a: &a [1, 1]\nb: &b [*a, *a]", "line 8 has a YAML alias"),
        ("objects: [net.Model]", "tensor_count: 3", "repeated"),
    ],
)
def test_a_bad_manifest_names_the_cause(tmp_path, old, new, cause):
    path = export(tmp_path)
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(lazyckpt.FormatError, match=f"model.yaml: .*{cause}"):
        lazyckpt.open(path)


def test_missing_weights_and_unlisted_tensors(tmp_path):
    path = export(tmp_path)
    save_file({**TENSORS, "smuggled": np.ones(1)}, tmp_path / "model.safetensors")
    assert list(lazyckpt.open(path)) == list(TENSORS)
    assert "'smuggled'" in lazyckpt.verify(path).problems[0]
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match="model.yaml.*model.safetensors"):
        lazyckpt.open(path)


@pytest.mark.parametrize("field", ["max_index_bytes", "max_tensors", "max_depth", "max_tensor_bytes", "max_file_bytes"])
def test_limits(tmp_path, field):
    with pytest.raises(lazyckpt.LimitError, match=rf"Limits\({field}="):
        lazyckpt.open(export(tmp_path), limits=lazyckpt.Limits(**{field: 2}))
