"""A converted folder is the same model. `test_convert_readers.py` asks the libraries themselves."""

import json
import os
import tarfile
import warnings
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import lazyckpt
from lazyckpt._cli.main import main
from tests.endpoint import Endpoint
from tests.reference import assert_all_same

COPY, STATE = "another copy of the weights", "training state"


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def tensors(name):
    return {f"{name}.{n}": torch.full((8,), float(len(name) + n)) for n in range(2)}


def make(folder, *names):
    """Weights or text, as the extension says. Each differs from the others."""
    for name in names:
        (path := Path(folder, name)).parent.mkdir(parents=True, exist_ok=True)
        if path.suffix == ".safetensors":
            save_file(tensors(name), path)
        elif path.suffix in (".bin", ".pt", ".pth", ".ckpt"):
            torch.save(tensors(name), path)
        else:
            path.write_text(json.dumps({"name": name}))


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in Path(folder).rglob("*") if path.is_file())


def test_everything_is_converted_copied_or_listed():
    converted = {
        "model.safetensors": "model.safetensors",
        "pytorch_model.fp16.bin": "model.fp16.safetensors",
        "adapter_model.bin": "adapter_model.safetensors",
        "2_Dense/pytorch_model.bin": "2_Dense/model.safetensors",
        "a/b/diffusion_pytorch_model.non_ema.bin": "a/b/diffusion_pytorch_model.non_ema.safetensors",
    }
    copied = [".gitattributes", "README.md", "modeling.py", "1_Pooling/config.json", "scheduler/config.json"]
    copied += ["sparse_linear.pt", "voices/first.pt", "speech_tokenizer.onnx", "model_head.pkl", "model.py"]
    left_out = dict.fromkeys(["pytorch_model.bin", "tf_model.h5", "consolidated.00.pth", "model.onnx"], COPY)
    left_out |= dict.fromkeys(["optimizer.pt", "rng_state_0.pth", "trainer_state.json", "a/training_args.bin"], STATE)
    make("in", *converted, *copied, *left_out, "onnx/model.onnx", "checkpoint-5/model.safetensors", ".git/HEAD")
    torch.save(tensors("model.safetensors"), "in/last.pt")
    torch.save({"state": {0: tensors("m")}, "param_groups": []}, "in/adam.pt")
    os.mkdir("in/empty")
    os.mkfifo("in/pipe")
    os.symlink("nowhere", "in/broken")
    os.symlink("..", "in/a/loop")
    result = lazyckpt.convert("in", "out")
    assert files("out") == sorted([*converted.values(), *copied])
    assert sorted(result.written) == [f"out/{name}" for name in files("out")]
    assert result.left_out.items() >= (left_out | {"onnx/": COPY, "checkpoint-5/": STATE, "adam.pt": STATE}).items()
    others = {"onnx/", "checkpoint-5/", "adam.pt", ".git/", "last.pt", "empty/", "broken", "pipe", "a/loop/"}
    assert result.left_out.keys() - left_out.keys() == others
    assert not result.warnings
    for old, new in converted.items():
        assert_all_same(load_file(f"out/{new}"), tensors(old))
    assert all(Path("out", name).read_bytes() == Path("in", name).read_bytes() for name in copied)


def test_a_pipeline_has_no_weights_of_its_own():
    make("in", "model_index.json", "unet/diffusion_pytorch_model.bin", "text_encoder/pytorch_model.bin")
    save_file(tensors("unet") | tensors("text"), "in/all-in-one.safetensors")
    save_file({"word": torch.ones(2)}, "in/learned_embeds.safetensors")
    assert lazyckpt.convert("in", "out").left_out == {"all-in-one.safetensors": COPY}
    assert files("out") == [
        "learned_embeds.safetensors",
        "model_index.json",
        "text_encoder/model.safetensors",
        "unet/diffusion_pytorch_model.safetensors",
    ]
    with pytest.raises(ValueError, match="several models.*unet/diffusion_pytorch_model.bin"):
        lazyckpt.convert("in", "part", select="*.0")
    with pytest.raises(lazyckpt.FormatError, match="name one of them: text_encoder, unet"):
        os.remove("in/all-in-one.safetensors")
        os.remove("in/learned_embeds.safetensors")
        lazyckpt.convert("in", "one.safetensors")


def test_a_folder_of_training_checkpoints_alone_names_them():
    make("in", "checkpoint-5/model.safetensors", "README.md")
    with pytest.raises(lazyckpt.FormatError, match="in: .*name one of them: checkpoint-5"):
        lazyckpt.convert("in", "out")


def test_one_file_cannot_take_the_weights_of_sub_folders():
    make("in", "model.safetensors", "2_Dense/model.safetensors", "onnx/model.onnx")
    assert list(lazyckpt.convert("in", "out.pt").left_out) == ["2_Dense/"]


@pytest.mark.parametrize(
    ("source", "options", "expected"),
    [
        ("in/adapter_model.bin", {}, "adapter_model.safetensors"),
        ("in/model.fp16.safetensors", {"format": "pt"}, "pytorch_model.fp16.bin"),
        ("in/last.ckpt", {}, "model.safetensors"),
    ],
)
def test_a_file_keeps_a_standard_stem(source, options, expected):
    make(".", source)
    assert lazyckpt.convert(source, "out/", **options).written == [f"out/{expected}"]


@pytest.mark.parametrize("name", ["last.ckpt", "consolidated.pth", "epoch.3.safetensors"])
def test_a_folders_only_checkpoint_gets_the_standard_name(name):
    make("in", name)
    assert lazyckpt.convert("in", "out").written == ["out/model.safetensors"]


def test_a_sharded_variant_there_and_back():
    make("in", "model.fp16.safetensors")
    lazyckpt.convert("in", "out", max_shard_size=32)
    shards = [f"model.fp16-0000{n}-of-00002.safetensors" for n in (1, 2)]
    assert files("out") == [*shards, "model.safetensors.index.fp16.json"]
    assert not lazyckpt.convert("out", "out", overwrite=True).left_out
    assert files("out") == ["model.fp16.safetensors"]
    assert not lazyckpt.diff("in", "out")


def test_a_variant_that_would_no_longer_match_is_left_out():
    make("in", "model.safetensors", "model.fp16.safetensors", "model.ema.safetensors", "sub/model.safetensors")
    assert lazyckpt.convert("in", "cast", dtype="bfloat16").left_out == {"model.fp16.safetensors": COPY}
    assert len(lazyckpt.convert("in", "part", select="*.0").left_out) == 2
    assert [len(lazyckpt.open(path)) for path in ("part", "part/sub")] == [1, 2]


def test_the_old_manifest_is_not_copied():
    lazyckpt.save(tensors("w"), "in/", manifest=True)
    assert list(lazyckpt.convert("in", "out", dtype="float16").left_out) == ["model.yaml"]
    Path("in/model.yaml").write_text("rate: 0.1")
    with pytest.raises(ValueError, match="two different files.*model.yaml"):
        lazyckpt.convert("in", "clash", manifest=True)


def test_a_checkpoint_that_is_a_folder_is_not_copied_as_well():
    lazyckpt.save({"layer": {"w": torch.ones(2)}, "b": torch.ones(1)}, "in.zarr")
    make("in.zarr", "huggingface/config.json", "logs/events.txt")
    assert not lazyckpt.convert("in.zarr", "out").left_out
    assert files("out") == ["config.json", "logs/events.txt", "model.safetensors"]


@pytest.mark.parametrize("source", ["stage3", "stage3/global_step2"])
def test_a_deepspeed_step_takes_the_config_from_above_it(source):
    with tarfile.open(Path(__file__).parents[1] / "formats/deepspeed/checkpoints.tar.xz") as tar:
        tar.extractall(filter="data")
    make("stage3", "config.json", "rng_state_0.pth", "zero_to_fp32.py", "zero_to_torch.py")
    lazyckpt.convert(source, "out")
    assert files("out") == ["config.json", "model.safetensors"]


def test_a_cast_updates_each_config():
    make("in", "model.safetensors", "sub/model.safetensors", "sub/config.json")
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "quantization_config": {"dtype": "int4"}}
    Path("in/config.json").write_text(json.dumps(config))
    lazyckpt.convert("in", "out", dtype=torch.bfloat16)
    expected = config | {"torch_dtype": "bfloat16", "text_config": {"dtype": "bfloat16"}}
    assert json.loads(Path("out/config.json").read_text()) == expected
    assert Path("out/sub/config.json").read_bytes() == Path("in/sub/config.json").read_bytes()
    assert load_file("out/sub/model.safetensors")["sub/model.safetensors.0"].dtype == torch.bfloat16
    lazyckpt.convert("in", "narrow", dtype="float8_e4m3fn")
    assert json.loads(Path("narrow/config.json").read_text()) == config
    Path("in/config.json").write_text("{")
    with pytest.raises(lazyckpt.FormatError, match="config.json: .*not valid JSON"):
        lazyckpt.convert("in", "bad", dtype="float16")
    assert not os.path.exists("bad")


@pytest.mark.parametrize("obstacle", ["z/model.safetensors", "z/notes.txt"])
def test_nothing_is_written_if_anything_is_in_the_way(obstacle):
    make("in", "model.safetensors", "z/model.safetensors", "z/notes.txt")
    os.makedirs("out/z")
    Path("out", obstacle).write_text("mine")
    with pytest.raises(FileExistsError, match=obstacle):
        lazyckpt.convert("in", "out")
    assert files("out") == [obstacle]


def test_a_destination_within_the_source_is_not_converted_again():
    make("in", "model.safetensors", "config.json")
    for _ in range(2):
        lazyckpt.convert("in", "in/out", overwrite=True)
    assert files("in/out") == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("old", "new", "format"),
    [
        ("model.safetensors", "model.safetensors", "pt"),
        ("model.safetensors", "model.safetensors", "npz"),
        ("model.safetensors", "adapter_model.bin", None),
        ("adapter_model.safetensors", "adapter_model.bin", "pt"),
        ("unet/diffusion_pytorch_model.fp16.safetensors", "unet/diffusion_pytorch_model.fp16.bin", "pt"),
    ],
)
def test_older_weights_that_would_hide_the_new_are_named_and_nothing_is_written(old, new, format):
    make("out", old)
    make("in", new)
    with pytest.raises(FileExistsError, match=f"would open out/{old} in place"):
        lazyckpt.convert("in", "out", format=format, overwrite=True)
    assert files("out") == [old]
    assert_all_same(load_file(f"out/{old}"), tensors(old))


def test_save_is_refused_only_by_weights_that_would_hide_the_new():
    make("out", "pytorch_model.bin")
    with warnings.catch_warnings(action="error"):
        for dest in ("out/", "out/model.fp16.safetensors", "out/adapter_model.bin", "out/last.pt"):
            lazyckpt.save(tensors("new"), dest)
    with pytest.raises(FileExistsError, match="would open out/model.safetensors in place"):
        lazyckpt.save(tensors("new"), "out/", format="pt")


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_the_metadata_that_shards_share_is_carried():
    os.mkdir("in")
    shards = [f"in/{n}.safetensors" for n in range(2)]
    for n, shard in enumerate(shards):
        save_file({f"w{n}": torch.ones(1)}, shard, {"format": "mlx", "run": "7", "part": str(n)})
    weight_map = {f"w{n}": f"{n}.safetensors" for n in range(2)}
    Path("in/model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    for source in ("in", shards):
        assert lazyckpt.convert(source, "a.safetensors", overwrite=True).left_out == {"the metadata": "part"}
        lazyckpt.save(lazyckpt.open(source), "b.safetensors")
        assert metadata_of("a.safetensors") == metadata_of("b.safetensors") == {"format": "mlx", "run": "7"}
    assert lazyckpt.convert("in", "a.npz").left_out == {"the metadata": "part, run"}


def test_save_carries_metadata_within_a_format_unless_it_is_given():
    save_file(tensors("w"), "in.safetensors", {"format": "mlx", "run": "7"})
    checkpoint = lazyckpt.open("in.safetensors")
    lazyckpt.save(checkpoint.select("*.0"), "a.safetensors")
    lazyckpt.save(checkpoint, "b.safetensors", metadata={})
    lazyckpt.save(checkpoint, "c.mega")
    assert (metadata_of("a.safetensors"), metadata_of("b.safetensors")) == (checkpoint.metadata, {"format": "pt"})
    assert "run" not in lazyckpt.open("c.mega").metadata


@pytest.mark.parametrize("options", [{}, {"max_shard_size": 16, "dtype": "float16", "manifest": True}])
def test_a_dry_run_tells_what_the_conversion_then_does(options):
    make("in", "pytorch_model.bin", "config.json", "optimizer.pt", "sub/model.safetensors")
    dry = lazyckpt.convert("in", "out", dry_run=True, **options)
    assert not os.path.exists("out")
    real = lazyckpt.convert("in", "out", **options)
    assert (dry.written, dry.left_out) == (real.written, real.left_out)
    assert dry.sizes == pytest.approx({path: os.path.getsize(path) for path in real.written}, rel=0.01)
    with pytest.raises(FileExistsError):
        lazyckpt.convert("in", "out", dry_run=True, **options)


def test_the_command_shows_a_dry_run(capsys):
    make("in", "model.safetensors", "config.json", *(f"rng_state_{n}.pth" for n in range(12)))
    assert main(["convert", "in", "out", "--dry-run"]) == 0
    printed = capsys.readouterr()
    assert printed.out.splitlines()[1] == "     23 B  out/config.json"
    assert printed.out.endswith("in 2 files; nothing was written\n")
    assert printed.err.count("(training state)") == 12
    assert main(["convert", "in", "out.zarr", "--dry-run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["sizes"] == {"out.zarr": 64}
    assert os.listdir() == ["in"]


def test_a_bucket_with_markers_for_its_folders(s3):
    make("in", "pytorch_model.bin", "sub/config.json")
    for name in files("in"):
        s3.put(Path("in", name), f"in/{name}")
    for marker in ("in/", "in/sub/", "in/empty/"):
        s3.fs.call_s3("put_object", Bucket=s3.url.removeprefix("s3://"), Key=marker, Body=b"")
    assert lazyckpt.convert(f"{s3.url}/in", "out").left_out == {"empty/": "an empty folder"}
    assert files("out") == ["model.safetensors", "sub/config.json"]


def test_a_web_server_that_cannot_list_says_so(tmp_path):
    make("served/models", "adapter_model.bin", "adapter_config.json")
    with Endpoint(tmp_path / "served") as server:
        result = lazyckpt.convert(f"{server.url}/models/", "out")
        assert not lazyckpt.convert(f"{server.url}/models/", "out.pt").left_out
    assert (result.written, list(result.left_out)) == (["out/adapter_model.safetensors"], ["the folder's other files"])
