"""The files come from DeepSpeed itself, by `deepspeed/make.py`."""

import re
import shutil
import subprocess
import sys
import tarfile
import threading
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import lazyckpt
from lazyckpt._storage.remote.backend import NETWORK
from tests.endpoint import Endpoint
from tests.formats.deepspeed.layout import save_stage_3
from tests.reference import assert_all_same, assert_reads_as, assert_same, rezip
from tests.servers import aim_at

OPTIMIZER = "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
MODEL = "zero_pp_rank_{}_mp_rank_00_model_states.pt"


@pytest.fixture
def root(tmp_path):
    with tarfile.open(Path(__file__).parent / "deepspeed/checkpoints.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")
    return tmp_path


@pytest.fixture
def endpoint(tmp_path, monkeypatch):
    with Endpoint(tmp_path) as server:
        aim_at(server.url, monkeypatch)
        yield server


@pytest.mark.parametrize("case", ["stage1", "stage2", "stage3", "llama"])
@pytest.mark.parametrize("step", ["", "global_step2"])
def test_it_gives_what_zero_to_fp32_does(root, case, step):
    expected, checkpoint = load_file(root / f"{case}.safetensors"), lazyckpt.open(root / case / step)
    assert (checkpoint.format, sorted(checkpoint)) == ("deepspeed-zero", sorted(expected))
    assert (checkpoint.metadata["world_size"], checkpoint.metadata["global_steps"]) == (3, 2)
    assert_reads_as(checkpoint, {name: expected[name] for name in checkpoint})
    for name, whole in expected.items():
        assert_same(checkpoint[name][1:][..., ::2].torch(), whole[1:][..., ::2])


def test_the_bfloat16_optimizer_holds_the_weights_before_rounding(root):
    expected, found = load_file(root / "bf16-optimizer.safetensors"), lazyckpt.open(root / "bf16-optimizer")
    assert (sorted(found), found["up.weight"].numpy().dtype) == (sorted(expected), "float32")
    assert_all_same({name: found[name].torch().to(each.dtype) for name, each in expected.items()}, expected)


@pytest.mark.parametrize("case", ["stage1", "stage3"])
def test_ties_stay_ties(root, case):
    assert not lazyckpt.convert(root / case, root / "out.safetensors", tied="drop").warnings
    assert len({"embed.weight", "head.weight"} & set(lazyckpt.open(root / "out.safetensors"))) == 1


@pytest.mark.parametrize(
    ("case", "removed", "cause"),
    [
        ("stage1", OPTIMIZER.format(2), "optim_states.pt file of rank 2 is missing"),
        ("stage3", OPTIMIZER.format("[01]"), "ranks 0, 1 are missing"),
        ("stage3", OPTIMIZER.format("*"), "all the ranks are missing"),
        ("stage3", MODEL.format(1), "model_states.pt file of rank 1 is missing"),
        ("stage2", "mp_rank*", "mp_rank_00_model_states.pt is missing"),
    ],
)
def test_a_missing_file_is_named(root, case, removed, cause):
    for path in (root / case / "global_step2").glob(removed):
        path.unlink()
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(root / case)


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        (f"stage3/global_step1/{OPTIMIZER.format(1)}", None, "different runs or steps: the step is 2.0 in one and 1.0"),
        (f"stage3/global_step1/{MODEL.format(2)}", None, "different runs or steps: the step is 2 in one and 1"),
        (f"stage1/global_step2/{OPTIMIZER.format(1)}", None, "different runs or steps: the stage"),
        (f"llama/global_step2/{OPTIMIZER.format(1)}", None, "different runs or steps: the list of the groups"),
        (f"llama/global_step2/{MODEL.format(0)}", None, "different runs or steps: a rank has"),
        (f"stage3/global_step2/{OPTIMIZER.format(1)}", OPTIMIZER.format(3), "is of a different run"),
        (f"stage3/global_step2/{OPTIMIZER.format(1)}", OPTIMIZER.format(1)[5:], "both are of rank 1"),
        ("stage3/latest", "zero_pp_rank_0_mp_rank_01_optim_states.pt", "tensor or pipeline parallelism"),
        ("stage3/latest", "layer_0_expert_0_mp_rank_00_model_states.pt", "expert parallelism"),
    ],
)
def test_a_file_that_does_not_belong_is_refused(root, source, name, cause):
    shutil.copy(root / source, root / "stage3/global_step2" / (name or ""))
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(root / "stage3")


def test_latest_may_name_a_step_that_is_gone(root):
    shutil.rmtree(root / "stage3/global_step2")
    with pytest.raises(lazyckpt.FormatError, match="latest names 'global_step2', which is not here.*global_step1"):
        lazyckpt.open(root / "stage3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_latest_may_be_written_by_hand(root, encoding):
    (root / "stage3/latest").write_text("global_step1/\r\n", encoding)
    assert_all_same(lazyckpt.open(root / "stage3").load(), lazyckpt.open(root / "stage3/global_step1").load())


def test_a_parameter_that_was_not_saved_gives_a_warning(tmp_path):
    path = save_stage_3(tmp_path, {"w": torch.ones(3)}, 2) / "global_step1" / MODEL.format(0)
    state = torch.load(path)
    state["module"]["untrained"] = torch.empty(0)
    torch.save(state, path)
    with pytest.warns(UserWarning, match="no values for untrained"):
        assert list(lazyckpt.open(tmp_path)) == ["w"]


@pytest.mark.parametrize("name", [OPTIMIZER.format(0), MODEL.format(0)])
def test_converting_one_rank_is_refused(root, name):
    with pytest.raises(ValueError, match="one rank's share of a ZeRO checkpoint"):
        lazyckpt.convert(root / "stage3/global_step2" / name, root / "out.safetensors")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("file", [f"stage1/*2/{OPTIMIZER.format(0)}", f"stage3/*2/{MODEL.format(0)}"])
def test_a_damaged_pickle_gives_no_other_kind_of_error(root, file):
    (path,) = root.glob(file)
    original = shutil.copy(path, root / "original")
    for at in range(0, zipfile.ZipFile(original).infolist()[0].file_size, 29):

        def flip(name, data, at=at):
            return name, data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] if name.endswith(".pkl") else data

        rezip(original, path, flip)
        with suppress(lazyckpt.CheckpointError), lazyckpt.open(path.parent) as checkpoint:
            assert checkpoint.load().keys() == checkpoint.keys()


def test_one_layer_on_s3_costs_its_own_bytes_and_no_moment_is_read(tmp_path, endpoint):
    tensors = {f"layers.{n}.{part}": torch.rand(509, 512) for n in range(4) for part in ("up", "down")}
    step = save_stage_3(tmp_path / "bucket/run", tensors, 4) / "global_step1"
    checkpoint = lazyckpt.open("s3://bucket/run", read_ahead=0)
    opened, indexes = endpoint.totals
    assert indexes < 5 * (2 * NETWORK.peek + 1024)  # the two ends of each optimizer file, and one model file
    layer = checkpoint.under("layers.2").load("torch")
    assert_all_same(layer, {part: tensors[f"layers.2.{part}"] for part in ("up", "down")})
    assert endpoint.totals[1] - indexes <= 1.01 * sum(each.nbytes for each in layer.values())

    assert_all_same(checkpoint.load("torch"), tensors)
    weights = zipfile.ZipFile(next(step.glob("*optim*"))).infolist()
    after_moments = next(each.header_offset for each in weights if each.filename.endswith("data/2"))
    assert min(int(re.search(r"\d+", seen.headers["Range"])[0]) for seen in endpoint.log[opened:]) >= after_moments


@pytest.mark.slow
def test_256_ranks_open_side_by_side_and_within_256_descriptors(tmp_path, endpoint):
    weight = torch.arange(1000.0)
    folder = save_stage_3(tmp_path / "bucket/run", {"w": weight}, 256)
    together, met = threading.Barrier(16, timeout=60), set()

    def meet(exchange):
        """A file's first request is answered only when 15 others are waiting too."""
        if "optim" in exchange.key and exchange.key not in met:
            met.add(exchange.key)
            together.wait()

    endpoint.intercept = meet
    assert_same(lazyckpt.open("s3://bucket/run")["w"].torch(), weight)
    assert (len(met), together.broken) == (256, False)
    program = """if True:
        import resource, sys, lazyckpt
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        assert lazyckpt.open(sys.argv[1])["w"].numpy().tolist() == list(range(1000))
        assert "torch" not in sys.modules
    """
    subprocess.run([sys.executable, "-c", program, folder], check=True)


@pytest.mark.slow
def test_it_converts_to_shards_that_transformers_loads(root):
    from transformers import AutoModelForCausalLM

    lazyckpt.convert(root / "llama", root / "out", dtype="bfloat16", max_shard_size=600)
    assert len(list(root.glob("out/*.safetensors"))) > 1
    loaded = AutoModelForCausalLM.from_pretrained(root / "out", dtype="bfloat16").state_dict()
    for name, whole in load_file(root / "llama.safetensors").items():
        assert_same(loaded[name], whole.bfloat16())
