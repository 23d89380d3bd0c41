import json
import subprocess
import sys

import pytest
import torch

from lazyckpt._cli.main import main


@pytest.fixture
def path(saved):
    weight = torch.arange(12.0).reshape(3, 4).bfloat16()
    weight[0, 0] = float("nan")
    return str(saved({"w": weight, "odd[0]": torch.tensor([1, 2]), "\x1b[31m": torch.arange(5e6).reshape(-1, 100)}))


def run(capsys, *arguments):
    status = main(arguments)
    printed = capsys.readouterr()
    assert (status, printed.err) == (0, "")
    return json.loads(printed.out) if "--json" in arguments else printed.out


def test_ls(capsys, path):
    lines = run(capsys, "ls", path).splitlines()
    assert lines[0].split() == ["w", "[3,", "4]", "bfloat16", "24", "B"]
    assert lines[2].startswith("\\x1b[31m")
    assert lines[3] == "3 tensors, 20.0 MB, torch-zip"
    listed = run(capsys, "ls", path, "w", "odd*", "--json")
    assert listed["tensors"][0] == {"name": "w", "shape": [3, 4], "dtype": "bfloat16", "nbytes": 24}
    assert (listed["format"], listed["nbytes"], len(listed["tensors"])) == ("torch-zip", 40, 2)


def test_show(capsys, path):
    shown = run(capsys, "show", path, "w[:2, ::2]", "--json")
    assert shown["values"] == [["nan", 2], [4, 6]]
    assert [shown[key] for key in ("shape", "min", "max", "mean", "nan_count")] == [[2, 2], 2, 6, 4, 1]
    assert run(capsys, "show", path, "odd[0]", "--json")["values"] == [1, 2]
    assert run(capsys, "show", path, "odd[0][[1, 0]][-1]", "--json")["values"] == 1
    assert run(capsys, "show", path, "w[:0]", "--json")["mean"] is None
    assert "min 1  max 11  mean 6  NaN 1" in run(capsys, "show", path, "w")


def test_show_a_large_tensor(capsys, path):
    shown = run(capsys, "show", path, "\x1b[31m", "--json")
    assert [shown[key] for key in ("values", "max", "mean")] == [None, 4_999_999, 2_499_999.5]
    text = run(capsys, "show", path, "\x1b[31m")
    assert ("\x1b" in text, "..." in text, "4.999999e+06]]" in text) == (False, True, True)


def test_the_histogram_counts_the_finite_values(capsys, saved):
    values = torch.cat([torch.randn(5000).double(), torch.tensor([float("inf"), float("nan")])])
    path = str(saved({"w": values, "few": torch.tensor([3, 5, 5])}))
    bins = run(capsys, "show", path, "w", "--json")["histogram"]
    assert [each["count"] for each in bins] == torch.histc(values[:5000], 12).tolist()
    assert [list(each.values()) for each in run(capsys, "show", path, "few", "--json")["histogram"]] == [
        [3, 3, 1],
        [4, 4, 0],
        [5, 5, 2],
    ]
    assert "█" * 40 in run(capsys, "show", path, "w")


def test_show_refuses_to_walk_a_tensor_that_is_mostly_repeats(capsys, saved):
    assert main(["show", str(saved({"w": torch.ones(1).expand(10**7, 10**7)})), "w"]) == 2
    assert "show a slice" in capsys.readouterr().err


@pytest.mark.parametrize("command", ["ls", "show", "convert", "verify", "diff", "--version"])
def test_help(capsys, command):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert ("lazyckpt 0." if command == "--version" else f"examples:\n  lazyckpt {command} ") in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["show", "{}", "v"], "no tensor 'v'; the nearest"),
        (["show", "{}", "w[9]"], "out of bounds"),
        (["show", "{}", "w[exit()]"], "is not an index"),
        (["ls", "{}", "x*"], "matches 'x*'"),
        (["ls", "{}", "--limit", "max_tensors=2"], "--limit max_tensors="),
        (["ls", "{}.absent"], "absent: No such file"),
        (["ls", __file__], "not a checkpoint"),
    ],
)
def test_errors_go_to_stderr_with_status_2(capsys, path, arguments, message):
    assert main([argument.replace("{}", path) for argument in arguments]) == 2
    printed = capsys.readouterr()
    assert (printed.out, message in printed.err) == ("", True)


def test_a_closed_pipe_is_silent(path):
    command = [sys.executable, "-m", "lazyckpt", "ls", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


@pytest.mark.parametrize("columns", [60, 80, 200])
def test_the_tree_keeps_its_guides_and_columns_at_any_width(saved, capsys, monkeypatch, columns):
    monkeypatch.setenv("COLUMNS", str(columns))
    parts = ("post_attention_layernorm.running_weight", "mlp.up", "mlp.down")
    path = saved({f"layers.{n}.{part}": torch.ones(1000, 20) for n in range(3) for part in parts})
    assert main(["ls", "--tree", str(path)]) == 0
    tree = capsys.readouterr().out.split("\n\n")[1].splitlines()
    assert (f"├ {parts[0]}" if columns > 80 else "running_weight  [1000, 20]" if columns > 60 else "…") in tree[1]
    assert len(tree) == 5
    assert all(line[0] in "├│└ " and len(line) <= columns for line in tree[1:])
    assert len({line.index("kB") for line in tree if "kB" in line}) == 1


def test_an_unexpected_exception_gives_a_traceback_and_status_2(capsys, path, monkeypatch):
    def broken(arguments):
        raise RuntimeError("a bug in \x1b[31m")

    monkeypatch.setattr("lazyckpt._cli.diff.run", broken)
    assert main(["diff", path, path]) == 2
    printed = capsys.readouterr()
    assert printed.out == ""
    assert printed.err.startswith("Traceback")
    assert printed.err.endswith("RuntimeError: a bug in \\x1b[31m\n")
