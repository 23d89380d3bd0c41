"""A model's folder is converted only if all of it is there, and sound."""

import pytest

import lazyckpt
from lazyckpt import FormatError, IntegrityError
from tests.formats.test_incomplete import TENSORS, assert_whole, flip, shards, zipped


@pytest.mark.parametrize("where", ["", "unet"])
def test_shards_without_an_index_convert_as_a_model(tmp_path, where):
    paths = shards(tmp_path / "model" / where)
    (tmp_path / "model" / where / "config.json").write_text("{}")
    result = lazyckpt.convert(tmp_path / "model", tmp_path / "out")
    assert not result.left_out
    assert sorted(path.name for path in (tmp_path / "out" / where).iterdir()) == ["config.json", "model.safetensors"]
    assert_whole(lazyckpt.open(tmp_path / "out" / where))
    paths[2].unlink()
    with pytest.raises(FormatError, match=paths[2].name):
        lazyckpt.convert(tmp_path / "model", tmp_path / "again")


def test_an_unfinished_companion_is_not_copied(tmp_path):
    lazyckpt.save(TENSORS, f"{tmp_path}/model/")
    (tmp_path / "model" / "tokenizer.model").write_bytes(bytes(100))
    (tmp_path / "model" / "tokenizer.model.aria2").touch()
    assert_whole(lazyckpt.open(tmp_path / "model"))
    with pytest.raises(FormatError, match=r"tokenizer\.model has not finished"):
        lazyckpt.convert(tmp_path / "model", tmp_path / "out")


def test_a_damaged_companion_is_not_copied_out_of_a_zip(tmp_path):
    lazyckpt.save(TENSORS, f"{tmp_path}/model/")
    (tmp_path / "model" / "vocab.txt").write_text("some words")
    flip(archive := zipped(tmp_path / "model"), b"some words")
    with pytest.raises(IntegrityError, match=r"vocab\.txt"):
        lazyckpt.convert(archive, f"{tmp_path}/out/")
