import gzip
import io
import pickle
import shutil
import tarfile
import zipfile

import pytest
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from tests.reference import assert_all_same, assert_reads_as, assert_same

KINDS = ["zip", "stored zip", "tar", "gztar", "bztar", "xztar"]


@pytest.fixture
def tensors():
    return {f"layers.{n}.weight": torch.randn(200, 300) for n in range(6)}


@pytest.fixture
def folder(tmp_path, tensors):
    lazyckpt.save(tensors, f"{tmp_path}/{'größe' * 25}/", max_shard_size="500kB")
    (folder := tmp_path / ("größe" * 25)).joinpath("config.json").write_text("{}")
    torch.save({"state": {0: {"step": torch.ones(())}}, "param_groups": []}, folder / "optimizer.pt")
    return folder


def packed(folder, kind, on_top=True):
    path = folder.parent / "model"
    if kind != "stored zip":
        return shutil.make_archive(path, kind, *((folder,) if on_top else (folder.parent, folder.name)))
    with zipfile.ZipFile(path, "w") as archive:
        for file in folder.iterdir():
            archive.write(file, file.name if on_top else f"{folder.name}/{file.name}")
    return path


def zip_of(files, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", compression) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.mark.parametrize("on_top", [True, False])
@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_opens_as_its_folder(folder, tensors, kind, on_top):
    checkpoint = lazyckpt.open(path := packed(folder, kind, on_top))
    assert checkpoint.format == "sharded"
    assert_reads_as(checkpoint, tensors)
    assert_same(pickle.loads(pickle.dumps(checkpoint["layers.4.weight"][5:9])).torch(), tensors["layers.4.weight"][5:9])
    assert lazyckpt.open(path, format="safetensors").keys() == tensors.keys()
    with pytest.raises(lazyckpt.FormatError, match="not torch-zip"):
        lazyckpt.open(path, format="torch-zip")


@pytest.mark.parametrize("kind", ["stored zip", "tar"])
def test_stored_members_are_read_by_range(folder, tensors, kind):
    checkpoint = lazyckpt.open(packed(folder, kind))
    assert_same(checkpoint["layers.3.weight"][:10].torch(), tensors["layers.3.weight"][:10])
    assert checkpoint.stats.bytes_read < 0.1 * sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.parametrize("kind", ["gztar", "xztar"])
def test_a_load_decodes_a_compressed_tar_once(folder, tensors, monkeypatch, kind):
    monkeypatch.setattr(tuning, "max_decompressed_in_memory", 0)
    shuffled = sorted(tensors, key=lambda name: name[7] in "145")
    checkpoint = lazyckpt.open(path := packed(folder, kind))
    lazy = {name: checkpoint[name] for name in reversed(shuffled)}
    before = checkpoint.stats.bytes_read
    assert_all_same(lazyckpt.materialize(lazy), {name: tensors[name] for name in lazy})
    with open(path, "rb") as file:
        assert checkpoint.stats.bytes_read - before <= file.seek(0, 2)


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: zip_of({"w.pt": data}, zipfile.ZIP_DEFLATED)])
def test_a_slice_of_deflated_data_starts_from_a_bookmark(saved, monkeypatch, pack):
    monkeypatch.setattr(tuning, "max_decompressed_in_memory", 0)
    monkeypatch.setattr(tuning, "decode_step", 100_000)
    monkeypatch.setattr(tuning, "bookmark_spacing", 100_000)
    monkeypatch.setattr(tuning, "max_bookmarks", 30)
    weight = torch.randn(2000, 1000)
    checkpoint = lazyckpt.open(pack(saved(weight).read_bytes()))
    for row in (1999, 1500, 700, 1900, 3):
        before = checkpoint.stats.bytes_read
        assert_same(checkpoint[""][row].torch(), weight[row])
        assert checkpoint.stats.bytes_read - before < weight.nbytes / 4
    assert_same(checkpoint[""].torch(), weight)


def test_several_checkpoints_are_each_under_their_name(saved):
    policy, moment = torch.rand(3), torch.rand(3)
    files = {
        "data": b'{"gamma": 0.99}',
        "pytorch_variables.pth": saved({}).read_bytes(),
        "policy.pth": saved({"net.weight": policy}).read_bytes(),
        "policy.optimizer.pth": saved({"state": {0: {"exp_avg": moment}}, "param_groups": [{"lr": 0.5}]}).read_bytes(),
        "ranks/0/w.pt.gz": gzip.compress(saved(policy).read_bytes()),
    }
    checkpoint = lazyckpt.open(zip_of(files))
    assert checkpoint.format == "torch-zip"
    names = ["policy.optimizer.pth.state.0.exp_avg", "policy.pth.net.weight", "ranks/0/w.pt.gz"]
    assert_reads_as(checkpoint, dict(zip(names, (moment, policy, policy))))
    assert list(checkpoint.under("policy.pth")) == ["net.weight"]
    assert checkpoint.tree["policy.optimizer.pth"]["param_groups"] == [{"lr": 0.5}]


@pytest.mark.parametrize("layout", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_links_are_followed_only_within_the_tar(tmp_path, saved, tensors, layout):
    blob, outside = f"blobs/{'a' * 120}", saved({"secret": torch.ones(1)})
    with tarfile.open(tmp_path / "m.tar", "w", format=layout) as archive:
        archive.add(saved(tensors), blob)
        for name, target in (("pytorch_model.bin", blob), ("model.safetensors", str(outside)), ("loop", "loop")):
            link = tarfile.TarInfo(name)
            link.type, link.linkname = tarfile.SYMTYPE, target
            archive.addfile(link)
    assert_reads_as(lazyckpt.open(tmp_path / "m.tar"), tensors)


def test_verify_finds_damage_in_a_stored_member(folder):
    data = bytearray(packed(folder, "stored zip").read_bytes())
    assert lazyckpt.verify(lazyckpt.open(data)).ok
    data[len(data) // 2] ^= 1
    assert not lazyckpt.verify(lazyckpt.open(data)).ok


def test_nesting_has_a_limit(saved):
    data = saved({"w": torch.ones(1)}).read_bytes()
    for pack in (gzip.compress, lambda data: zip_of({"inner": data}), gzip.compress):
        data = pack(data)
        assert list(lazyckpt.open(data)) == ["w"]
    with pytest.raises(lazyckpt.LimitError, match="within 3 others"):
        lazyckpt.open(gzip.compress(data))


def test_bombs(monkeypatch):
    monkeypatch.setattr(tuning, "min_unpacked_allowance", 1 << 20)
    part = gzip.compress(bytes(900_000))
    many = zip_of({f"{n}.gz": part for n in range(50)}, zipfile.ZIP_DEFLATED)
    for bomb in (gzip.compress(bytes(5 << 20)), zip_of({"w.pt": bytes(5 << 20)}, zipfile.ZIP_DEFLATED), many):
        with pytest.raises(lazyckpt.LimitError, match="unpack to over.*max_file_bytes"):
            lazyckpt.open(bomb)


def test_a_folder_opens_an_archive_only_for_want_of_a_checkpoint(tmp_path, saved):
    data = saved({"w": torch.ones(1)}).read_bytes()
    (folder := tmp_path / "run").mkdir()
    (folder / "code.zip").write_bytes(zip_of({"train.py": b"pass"}))
    (folder / "old.pt.gz").write_bytes(gzip.compress(data))
    assert list(lazyckpt.open(folder)) == ["w"]
    torch.save({"new": torch.ones(1)}, folder / "last.pt")
    assert list(lazyckpt.open(folder)) == ["new"]


def test_converting_an_archive_brings_the_models_other_files(folder, tensors, tmp_path):
    result = lazyckpt.convert(packed(folder, "gztar", on_top=False), f"{tmp_path}/out/")
    assert list(result.left_out) == ["optimizer.pt"]
    assert (tmp_path / "out/config.json").read_text() == "{}"
    assert_reads_as(lazyckpt.open(tmp_path / "out"), tensors)


@pytest.mark.slow
def test_from_pretrained_finds_the_config_in_an_archive(tmp_path):
    from transformers import AutoModel, GPT2Config

    model = AutoModel.from_config(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=11))
    model.save_pretrained(tmp_path / "gpt")
    loaded = lazyckpt.transformers.from_pretrained(AutoModel, packed(tmp_path / "gpt", "gztar"))
    assert_all_same(loaded.state_dict(), model.state_dict())
