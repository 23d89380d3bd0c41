"""Whole runs: listing, averaging and verifying a trainer's output, and comparing two of its steps."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import lazyckpt
from tests.cli.test_questions import squeezed
from tests.reference import assert_all_same

STEPS = (500, 1000, 1500, 2000)


def weights(step):
    return {f"model.layers.{n}.weight": torch.full((2, 4), step + n / 4) for n in range(4)}


@pytest.fixture
def output(tmp_path):
    for step in STEPS:
        (folder := tmp_path / "run" / f"checkpoint-{step}").mkdir(parents=True)
        save_file(weights(step), folder / "model.safetensors")
        torch.save({"state": {0: {"exp_avg": torch.full((64,), 1.5)}}, "param_groups": []}, folder / "optimizer.pt")
        torch.save({"last_epoch": step}, folder / "scheduler.pt")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step, "loss": float("nan")}))
        (folder / "config.json").write_text(json.dumps({"num_hidden_layers": 4}))
    (tmp_path / "run/runs/Jan01_12").mkdir(parents=True)
    (tmp_path / "run/runs/Jan01_12/events.out").touch()
    return tmp_path / "run"


def test_ls_of_a_run(run, output):
    rows = [f"checkpoint-{step} {step} 4 128 B safetensors" for step in STEPS]
    table = ["checkpoint step tensors size format", *rows, "4 checkpoints, 512 B"]
    assert squeezed(run("ls", output)) == table
    first = {"name": "checkpoint-500", "step": 500, "format": "safetensors", "tensors": 4, "nbytes": 128, "error": None}
    assert run("ls", output, "--json")["checkpoints"][0] == first

    shutil.copy(output / "checkpoint-2000/model.safetensors", output)
    assert squeezed(run("ls", output))[4:] == ["4 tensors, 128 B, safetensors", "", *table]
    assert {"tensors", "checkpoints"} <= run("ls", output, "--json").keys()

    (output / "checkpoint-2000/model.safetensors").write_bytes(b"cut")
    assert "checkpoint-2000 2000 - - does not open: " in squeezed(run("ls", output))[-2]


def test_ls_of_files_takes_the_step_from_the_name_or_the_file(run, tmp_path):
    for name, step in {"epoch=10-step=30.ckpt": 0, "last.ckpt": 31, "epoch=9-step=7.ckpt": 0, "best.pt": None}.items():
        torch.save({"global_step": step, "w": torch.ones(1)}, tmp_path / name)
    listed = [(each["name"][:8], each["step"]) for each in run("ls", tmp_path, "--json")["checkpoints"]]
    assert listed == [("epoch=9-", 7), ("epoch=10", 30), ("last.ckp", 31), ("best.pt", None)]
    (tmp_path / "empty").mkdir()
    assert "has no checkpoint" in run("ls", tmp_path / "empty", status=2)


def test_average_of_a_run_in_a_bucket(run, output, s3):
    url = s3.put(output)
    assert [each["step"] for each in run("ls", url, "--json")["checkpoints"]] == list(STEPS)
    run("average", url, f"{s3.url}/release", "--last", 3, "--exclude", "model.layers.{2,3}.*")
    result = lazyckpt.open(f"{s3.url}/release")
    assert result.config == {"num_hidden_layers": 2}
    assert_all_same(result.load("torch"), dict(list(weights(1500).items())[:2]))
    assert lazyckpt.verify(f"{url}/checkpoint-500").training_state[0] == "optimizer.pt"


def test_average_takes_only_what_is_chosen_and_rounds_once(run, saved, tmp_path):
    paths = [
        saved({"model": {"w": torch.tensor([1 + n / 128]).bfloat16(), "head": torch.ones(n + 1)}, f"other{n}": 1})
        for n in range(2)
    ]
    command = ["average", *paths, out := tmp_path / "out.safetensors", "--under", "model"]
    assert "'head' is float32 (1,)" in run(*command, status=2)
    command += ["--exclude", "head", "--dtype", "float32", "--rename", "w=v"]
    run(*command, "--weights", 1.5, -0.5)
    assert load_file(out)["v"].item() == 1 - 0.5 / 128
    assert "--force" in run(*command, "--weights", "1,3", status=2)
    assert "--last N" in run("average", *paths, status=2)


def test_verify_checks_the_training_state(run, output):
    folder = output / "checkpoint-500"
    assert "checked too: optimizer.pt, scheduler.pt, trainer_state.json." in run("verify", folder)
    (folder / "global_step500").mkdir()
    shard = folder / "global_step500/zero_pp_rank_0_mp_rank_00_optim_states.pt"
    shard.write_bytes((folder / "optimizer.pt").read_bytes().replace(b"\0\0\xc0\x3f", bytes(4), 1))
    for name in ("scheduler.pt", "trainer_state.json"):
        (folder / name).write_bytes((folder / name).read_bytes()[:-9])
    result = lazyckpt.verify(folder)
    assert list(result.damaged) == [f"global_step500/{shard.name}: state.0.exp_avg"]
    assert ["scheduler.pt" in result.problems[0], "trainer_state.json" in result.problems[1]] == [True, True]
    assert lazyckpt.verify(folder / "model.safetensors") and lazyckpt.verify(lazyckpt.open(folder).under("model"))


def test_diff_by_depth(run, saved):
    old = {f"h.{n}.{part}": torch.ones(4) for n in (10, *range(10)) for part in ("ln_1.weight", "up")}
    new = old | {"h.9.up": torch.full((4,), 2.0), "h.10.up": torch.full((4,), 3.0), "h.0.up": torch.ones(5)}
    lines = squeezed(run("diff", saved(old), saved(new), "--tree", status=1))
    assert lines[lines.index("By depth rel_l2") :][1:5] == ["h.0 -", "h.{1..8} 0", "h.9 0.707", "h.10 1.41"]
    found = lazyckpt.diff(old, new | {"<b>": torch.ones(1)})
    assert found.by_depth["h.9"] == pytest.approx(0.5**0.5)
    assert repr(found) == "<Difference: 3 changed, 1 added, 0 removed, 19 the same>"
    assert all(text in found._repr_html_() for text in ("h.{1..8}", "h.10.up", "&lt;b&gt;", "(4,) -&gt; float32 (5,)"))


def test_diff_suggests_the_prefixes_that_would_match(run, saved):
    model = weights(0) | {"head.weight": torch.ones(1)}
    adam = [{"state": {n: {"exp_avg": torch.ones(1), "step": torch.ones(())} for n in range(30)}}]
    wrapped = saved({"state_dict": {f"module.{name}": each for name, each in model.items()}, "optimizers": adam})
    assert "try --under-a state_dict.module\n" in run("diff", wrapped, saved(model), "--tree", status=1)
    printed = run("diff", saved({"ema": model}), wrapped, "--under-b", "state_dict", "--tree", status=1)
    assert "try --under-a ema --under-b state_dict.module\n" in printed
    assert "diff(a, b.under('state_dict.module'))" in repr(lazyckpt.diff(model, wrapped))
    assert lazyckpt.diff(model, {f"other.{n}.bias": torch.ones(1) for n in range(4)}).prefixes is None


@pytest.mark.slow
def test_a_real_trainer_s_last_three_are_published_without_two_layers(run, s3, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=32, num_hidden_layers=4, tie_word_embeddings=True, **sizes)
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(32, (32, 8))]
    settings = {"max_steps": 12, "save_steps": 3, "learning_rate": 0.01, "report_to": [], "use_cpu": True}
    trainer = transformers.Trainer(
        transformers.Qwen2ForCausalLM(config),
        transformers.TrainingArguments(tmp_path / "run", disable_tqdm=True, **settings),
        train_dataset=data,
    )
    trainer.train()
    trainer.save_model()
    url = s3.put(tmp_path / "run")
    verified = lazyckpt.verify(f"{url}/checkpoint-12", finite=True)
    assert verified and {"optimizer.pt", "rng_state.pth", "training_args.bin"} <= set(verified.training_state)

    run("average", url, tmp_path / "command", "--last", 3, "--exclude", "model.layers.{2,3}.*")
    lazyckpt.convert(lazyckpt.average(url, last=3).select(exclude="model.layers.{2,3}.*"), f"{s3.url}/release/")
    s3.fs.get(f"{s3.url}/release", str(tmp_path / "python"), recursive=True)
    steps = [load_file(tmp_path / f"run/checkpoint-{step}/model.safetensors") for step in (6, 9, 12)]
    for folder in ("command", "python"):
        model, info = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / folder, output_loading_info=True)
        assert len(model.model.layers) == 2 and not any(info.values())
        for name, parameter in model.named_parameters():
            assert parameter.equal((sum(step[name].double() for step in steps) / 3).float())
