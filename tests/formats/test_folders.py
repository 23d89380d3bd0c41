"""Which file of a folder opens as its model."""

import argparse
import json
import subprocess
import sys
import zipfile

import pytest
import torch
from safetensors.torch import save_file

import lazyckpt
from tests.reference import assert_reads_as


def write(folder, *names):
    """Checkpoints whose one tensor has the name of the file."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if ".index." in name:
            shard = f"shard-of-{name.replace('.', '-')}.safetensors"
            save_file({name: torch.ones(1)}, folder / shard)
            (folder / name).write_text(json.dumps({"weight_map": {name: shard}}))
        else:
            (save_file if name.endswith(".safetensors") else torch.save)({name: torch.ones(1)}, folder / name)


@pytest.mark.parametrize(
    "names",
    [
        ["adapter_model.safetensors", "adapter_model.bin", "embeddings.pt"],
        ["pytorch_model.bin", "adapter_model.safetensors"],
        ["pytorch_model.bin", "model.fp16.safetensors"],
        ["model.fp16.safetensors", "pytorch_model.fp16.bin", "adapter_model.safetensors"],
        ["diffusion_pytorch_model.safetensors.index.fp16.json", "diffusion_pytorch_model.fp16.bin"],
        ["unet.safetensors.index.fp16.json"],
        ["last.pt", "optimizer.bin", "optimizer_1.bin", "scheduler.pt", "rng_state_0.pth", "random_states_0.pkl"],
    ],
    ids=lambda names: "+".join(names[:2]),
)
def test_the_first_is_the_model(tmp_path, names):
    write(tmp_path, *names)
    assert list(lazyckpt.open(tmp_path)) == names[:1]


def test_the_choice_between_variants_is_left_to_the_user(tmp_path):
    write(tmp_path, "model.fp16.safetensors", "model.non_ema.safetensors", "adapter_model.bin")
    with pytest.raises(lazyckpt.FormatError, match="several.*model.fp16.safetensors, model.non_ema.safetensors"):
        lazyckpt.open(tmp_path)


def test_what_is_not_a_model_is_no_rival_and_never_opens(tmp_path):
    layer = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(2)).sum().backward()
    optimizer.step()
    torch.save(optimizer.state_dict(), tmp_path / "adam.pt")
    torch.save(argparse.Namespace(lr=0.1), tmp_path / "options.bin")
    torch.save({"cpu": torch.get_rng_state()}, tmp_path / "rng_state.pth")
    with pytest.raises(lazyckpt.FormatError, match="no checkpoint.*rng_state.pth, opens only by its own name"):
        lazyckpt.open(tmp_path)
    assert list(lazyckpt.open(tmp_path / "rng_state.pth")) == ["cpu"]
    torch.save(layer.state_dict(), tmp_path / "net.pt")
    assert_reads_as(lazyckpt.open(tmp_path), layer.state_dict())


def test_the_error_names_the_sub_folders_with_models(tmp_path, s3):
    names = ["optimizer.bin", "unet/diffusion_pytorch_model.bin", "run/7/last.ckpt", "state/optimizer.pt"]
    write(tmp_path, *names)
    for name in names:
        lazyckpt.save(lazyckpt.open(tmp_path / name), f"{s3.url}/top/{name}")
    for source in (tmp_path, f"{s3.url}/top"):
        with pytest.raises(lazyckpt.FormatError, match="name one of them: unet, run/7$"):
            lazyckpt.open(source)


def test_an_unzipped_torch_file_is_explained_and_the_advice_works(tmp_path, saved):
    state = {"w": torch.randn(3)}
    with zipfile.ZipFile(saved(state)) as archive:
        archive.extractall(tmp_path / "out")
    (folder,) = (tmp_path / "out").iterdir()
    for source in (folder, folder / "data.pkl"):
        with pytest.raises(lazyckpt.FormatError, match="torch file that was unzipped.*python -m zipfile -c"):
            lazyckpt.open(source)
    subprocess.run([sys.executable, "-m", "zipfile", "-c", tmp_path / "model.pt", folder], check=True)
    assert_reads_as(lazyckpt.open(tmp_path / "model.pt"), state)
