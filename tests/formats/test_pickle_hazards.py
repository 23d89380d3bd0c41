"""Files of up to a megabyte that are built to hurt, and the densest ones that are honest."""

import collections
import contextlib
import datetime
import functools
import io
import itertools
import pathlib
import pickle
import random
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import torch

import lazyckpt
from lazyckpt._cli.main import main
from tests.reference import Call
from tests.samples.torch_formats import legacy, samples, saved

MB = 1_000_000


def opcodes(value):
    """They fill no memo slot."""
    buffer = io.BytesIO()
    pickler = pickle.Pickler(buffer, 3)
    pickler.fast = True
    pickler.dump(value)
    return buffer.getvalue()[2:-1]


def again(step, setup=b"", size=MB):
    """A list of as many results of `step` as fit."""
    return b"\x80\x04" + setup + b"(" + step * ((size - len(setup) - 9) // len(step)) + b"l."


def calls(name, *args):
    return again(b"h\0h\1R", b"c" + name.replace(b" ", b"\n") + b"\nq\0" + opcodes(args) + b"q\1")


def chain(name, link):
    """Containers of a type, each holding the one before, and then dropped."""
    return again(b"h\0)R" + link + b"q\x010", b"c" + name + b"\nq\0Nq\1", 4 * MB)


def deflated(data):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("archive/data.pkl", data)
    return buffer.getvalue()


def crowded():
    """Integer keys along one probe sequence of a dict, and then the one at its end, over and over."""
    mask, key = 2**17 - 1, 2**17 + 1
    slots, slot, perturb = {}, key & mask, key
    while len(slots) < 80_000:
        slots[slot] = None
        perturb >>= 5
        slot = (5 * slot + perturb + 1) & mask
    keys = b"".join(b"J" + struct.pack("<i", slot) + b"N" for slot in slots)
    return b"\x80\x04J" + struct.pack("<i", key) + b"q\0}(" + keys + b"h\0N" * 170_000 + b"u."


def clique(count):
    nodes = [[] for _ in range(count)]
    for node in nodes:
        node += nodes
    return nodes


def sharing_a_state(count, state):
    data = torch.ones(1)
    return [Call(torch._utils._rebuild_parameter_with_state, data, False, None, state) for _ in range(count)]


ARRAY = opcodes(np.ones(1))
LONG = "x" * 400_000
MODULE = b"}(" + b"".join(opcodes(group) + b"h\0" for group in ("_parameters", "_buffers", "_modules")) + b"u"

HOSTILE = {
    "empty sets": lambda: again(b"\x8f"),
    "empty lists": lambda: again(b"]"),
    "empty dicts": lambda: again(b"}"),
    "marks": lambda: again(b"("),
    "memo writes": lambda: b"\x80\x04N" + b"\x94" * MB + b".",
    "objects": lambda: again(b"h\0)R", b"cm\nC\nq\0"),
    "calls of calls": lambda: b"\x80\x04cm\nC\n" + b")R" * 490_000 + b".",
    "long globals": lambda: again(b"h\0h\0\x93", opcodes(LONG) + b"q\0"),
    "many arguments": lambda: calls(b"pathlib PosixPath", *[""] * 80_000),
    "long paths": lambda: calls(b"pathlib PosixPath", "a/" * 200_000),
    "set copies": lambda: calls(b"builtins set", list(range(50_000))),
    "dict copies": lambda: calls(b"builtins dict", dict.fromkeys(range(50_000))),
    "deques": lambda: calls(b"collections deque"),
    "encodings": lambda: calls(b"_codecs encode", LONG, "latin1"),
    "text scalars": lambda: calls(b"numpy._core.multiarray scalar", np.dtype("U1"), b"a\0\0\0" * 100_000),
    "arrays": lambda: calls(b"numpy._core.numeric _frombuffer", b"a", np.dtype("u1"), (1,) * 60, "C"),
    "storages": lambda: calls(b"torch.storage _load_from_bytes", legacy(torch.ones(1))),
    "long equal keys": lambda: (
        b"\x80\x04}" + opcodes(LONG) + b"Ns" + opcodes(LONG) + b"q\x000(" + b"h\0N" * 60_000 + b"u."
    ),
    "crowded keys": crowded,
    "long names": lambda: b"\x80\x04}" + opcodes(LONG) + b"(" + ARRAY + b"2" * 500_000 + b"ls.",
    "long prefixes": lambda: b"\x80\x04}" + opcodes(LONG) + b"(" + b"N\x85" * 250_000 + b"ls.",
    "many names": lambda: b"\x80\x04(" + ARRAY + b"2" * MB + b"l.",
    "shared state": lambda: again(b"h\0)Rh\1b", b"cm\nC\nq\0" + opcodes([None] * 400_000) + b"q\1"),
    "one state for many tensors": lambda: saved(sharing_a_state(5000, dict.fromkeys(map(str, range(20_000))))),
    "doubled tuples": lambda: b"\x80\x04)" + b"2\x86" * 60 + b".",
    "doubled tuples in an object": lambda: b"\x80\x04cm\nC\n)R)" + b"2\x86" * 60 + b"b.",
    "repeated text": lambda: again(b"h\0", opcodes(LONG) + b"q\0"),
    "repeated long name": lambda: b"\x80\x04}" + opcodes(LONG) + ARRAY + b"q\0sK\0(" + b"h\0" * 250_000 + b"ls.",
    "a clique of lists": lambda: pickle.dumps(clique(30)),
    "depth by sharing": lambda: b"\x80\x04()" + b"2\x85" * 5000 + b"l.",
    "nested reconstructors": lambda: (
        b"\x80\x04ccopyreg\n_reconstructor\nq\0" + b"h\0N" * 5000 + b")" + b"\x87" * 5000 + b"R."
    ),
    "inflated opcodes": lambda: deflated(again(b"N0", size=50 * MB)),
    "inflated memo": lambda: deflated(b"N" + b"\x94" * 50 * MB),
    "inflated items": lambda: deflated(again(b"N", size=50 * MB)),
    "inflated text": lambda: deflated(pickle.dumps("x" * 100 * MB, 4)),
    "inflated line": lambda: deflated(b"V" + b"x" * 100 * MB),
    "sparse entries by zero strides": lambda: saved(
        Call(
            torch._utils._rebuild_sparse_tensor,
            torch.sparse_coo,
            (torch.zeros(1, 1, dtype=int).expand(1, 10**9), torch.ones(1).expand(10**9), (2,)),
        )
    ),
}

HARMLESS = {
    "a module that is its own group": lambda: b"\x80\x04cm\nC\n)Rq\0" + MODULE + b"b.",
    "a time unit of zero": lambda: pickle.dumps(np.zeros(1, "M8[7s]"), 3).replace(b"K\x07", b"K\0"),
    "a time unit over zero": lambda: pickle.dumps(np.zeros(1, "M8[s]"), 3).replace(b"C\x01s", b"C\x03s/0"),
    "an unknown device": lambda: pickle.dumps(Call(torch.device, "abacus", 10**9)),
    "a huge size": lambda: pickle.dumps(Call(torch.Size, (2**70,))),
    "one label many times": lambda: pickle.dumps({"0": {float("nan"): [1] for _ in range(30_000)}}),
}


def exercise(data):
    checkpoint = lazyckpt.open(data)
    tree = checkpoint.tree
    repr(tree), repr(getattr(tree, "state", None)), dict(checkpoint.items())
    for prefix in ("0", "0.nan", "_modules._modules"):
        with contextlib.suppress(KeyError):
            repr(checkpoint.under(prefix).tree)
    lazyckpt.materialize(tree, "torch" if not checkpoint else "numpy")
    return checkpoint


@pytest.mark.parametrize("name", HOSTILE)
def test_hostile_files_are_refused(name):
    data = HOSTILE[name]()
    assert len(data) <= 2**20
    with pytest.raises(lazyckpt.LimitError):
        exercise(data)


@pytest.mark.parametrize("name", HARMLESS)
def test_odd_files_are_harmless(name):
    assert len(exercise(HARMLESS[name]())) == 0


def test_long_chains_do_not_overflow_the_stack_when_they_are_freed(tmp_path):
    parameter = b"ctorch._utils\n_rebuild_parameter_with_state\nq\0" + ARRAY + b"q\1q\2"
    files = [
        chain(b"collections\ndeque", b"h\1a"),
        chain(b"collections\ndefaultdict", b"Nh\1s"),
        again(b"h\0(h\2NNh\1tRq\x010", parameter, 2 * MB),
    ]
    for number, data in enumerate(files):
        (tmp_path / str(number)).write_bytes(data)
    script = """if True:
        import contextlib, pathlib, sys, threading, lazyckpt
        def run():
            for path in pathlib.Path(sys.argv[1]).iterdir():
                with contextlib.suppress(lazyckpt.LimitError):
                    lazyckpt.open(path)
            print("survived")
        # From 3.13 on, Python itself goes 10,000 containers deep before it puts off freeing the rest.
        threading.stack_size((1 if sys.version_info < (3, 13) else 4) << 20)
        threading.Thread(target=run).start()
    """
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True) == "survived\n"


class Node:
    pass


def graph(count):
    nodes = [Node() for _ in range(count)]
    for node in nodes:
        node.weight, node.others = np.ones(1), list(nodes)
    return nodes


def views(count):
    return list(torch.arange(count).unbind())


#: Each is about a megabyte, and gives so many tensors.
HONEST = {
    "nones under a long name": (lambda: pickle.dumps({"k" * 200: [None] * MB}), 0),
    "empty lists": (lambda: pickle.dumps([[] for _ in range(500_000)]), 0),
    "pairs": (lambda: pickle.dumps([(n % 200, 1) for n in range(170_000)]), 0),
    "sets": (lambda: pickle.dumps([{n % 200} for n in range(100_000)]), 0),
    "objects": (lambda: pickle.dumps([Node() for _ in range(200_000)]), 0),
    "integer keys": (lambda: pickle.dumps(dict.fromkeys(range(0, 170_000 * 1024, 1024))), 0),
    "tuple keys": (lambda: pickle.dumps({(n // 300, n % 300): n % 9 for n in range(90_000)}), 0),
    "keys that share a hash": (lambda: pickle.dumps(set(itertools.product((-1, -2), repeat=8))), 0),
    "paths": (lambda: pickle.dumps([pathlib.PurePath(f"/data/train/{n}") for n in range(35_000)]), 0),
    "dates": (lambda: pickle.dumps([datetime.date.fromordinal(n + 1) for n in range(75_000)]), 0),
    "numpy scalars": (lambda: pickle.dumps(list(np.arange(60_000, dtype="f4"))), 0),
    "a shared row": (lambda: pickle.dumps([[0] * 1000] * 1000), 0),
    "nested defaultdicts": (
        lambda: pickle.dumps(collections.defaultdict(None, {n: collections.defaultdict(int) for n in range(50_000)})),
        0,
    ),
    "arrays": (lambda: pickle.dumps([np.ones(1, "u1") for _ in range(28_000)]), 28_000),
    "one array many times": (lambda: pickle.dumps([np.ones(1)] * 400_000), 400_000),
    "a graph": (lambda: pickle.dumps(graph(40)), 40),
    "views": (lambda: saved(views(20_000), pickle_protocol=4), 20_000),
    "tensors under plain pickle": (lambda: pickle.dumps([torch.ones(1) for _ in range(3300)]), 3300),
    "deflated floats": (lambda: deflated(pickle.dumps([n % 7 / 2 for n in range(MB)], 2)), 0),
    "deflated zeros": (lambda: deflated(pickle.dumps(np.zeros(50 * MB, "u1"), 4)), 1),
}


def sharing_a_list(count):
    nodes, shared = [Node() for _ in range(count)], [[0]] * 200_000
    for node in nodes:
        node.shared = shared
    return nodes


def sharing_an_attribute(count, value):
    tensors = views(count)
    for tensor in tensors:
        tensor.note = value
    return tensors


#: These open, and a writer that worked through each path by itself would take minutes or gigabytes.
COSTLY = {
    "values under a long name": lambda: pickle.dumps({"w": np.ones(1), LONG: [[], *[None] * 500_000]}),
    "objects that hold each other": lambda: pickle.dumps(graph(60)),
    "objects that share a list": lambda: pickle.dumps([np.ones(1), sharing_a_list(20_000)]),
    "tensors that share an attribute": lambda: saved(sharing_an_attribute(5000, [0] * 200_000), pickle_protocol=4),
    "one long path many times": lambda: pickle.dumps([np.ones(1), *[pathlib.PurePath(LONG)] * 200_000]),
}


@pytest.mark.parametrize("name", [*COSTLY, *HARMLESS])
def test_converting_costs_in_step_with_the_file(name, tmp_path, capsys):
    (source := tmp_path / "source").write_bytes((COSTLY | HARMLESS)[name]())
    for dest in (tmp_path / "out.pt", tmp_path / "out.safetensors"):
        status = main(["convert", str(source), str(dest), "--json"])
        printed = capsys.readouterr()
        assert "Traceback" not in printed.err
        assert len(printed.out) < 10 * MB
        if status:
            assert name in HARMLESS or "repeats itself" in printed.err
        else:
            assert list(lazyckpt.open(dest)) == list(lazyckpt.open(source))
            assert dest.stat().st_size < 10 * MB


def test_attributes_are_bounded_like_the_tree_and_stay_shared(tmp_path):
    doubled = functools.reduce(lambda inner, _: [inner, inner], range(60), [])
    tensors = sharing_an_attribute(2, doubled)
    for tensor in tensors:
        tensor.code = [doubled, Node]
    checkpoint = lazyckpt.open(saved(tensors))
    with pytest.raises(lazyckpt.LimitError, match="tensor '0'.*repeats itself"):
        _ = checkpoint["0"].attributes
    with pytest.warns(UserWarning, match="'code' of tensor") as caught:
        lazyckpt.save(checkpoint.tree, tmp_path / "copy.pt")
    first, second = torch.load(tmp_path / "copy.pt")
    assert (len(caught), list(vars(second)), first.note is second.note) == (2, ["note"], True)


def test_the_stand_in_rebuilds_a_shared_attribute_once():
    first, *_, last = lazyckpt.torch.load(COSTLY["tensors that share an attribute"]())
    assert (len(first.note), first.note is last.note) == (200_000, True)


@pytest.mark.parametrize("name", HONEST)
def test_honest_files_open(name):
    make, count = HONEST[name]
    checkpoint = lazyckpt.open(make())
    assert len(checkpoint) == count
    assert checkpoint.tree is not None


def test_a_large_state_dict_is_named_under_each_path_and_loses_nothing_to_a_clash():
    state = {f"w{number}": np.full(1, number) for number in range(20)}
    checkpoint = lazyckpt.open(pickle.dumps({"a.w3": np.full(1, -1), "a": state, "b": state}))
    assert list(checkpoint)[:6] == ["a.w3", "a.w0", "a.w1", "a.w2", "a.w3#1", "a.w4"]
    assert list(checkpoint.under("b")) == list(state)
    assert [checkpoint[name].numpy()[0] for name in ("a.w3", "a.w3#1", "b.w3")] == [-1, 3, 3]


def test_a_refusal_says_how_to_lift_it():
    data = pickle.dumps([[0] * 10_000] * 10_000)
    with pytest.raises(lazyckpt.LimitError, match="max_index_bytes"):
        _ = lazyckpt.open(data).tree
    assert len(lazyckpt.open(data, limits=lazyckpt.Limits(max_index_bytes=None)).tree) == 10_000


def test_a_tree_that_is_refused_does_not_block_its_tensors():
    doubled = functools.reduce(lambda inner, _: (inner, inner), range(60), ())
    assert lazyckpt.open(pickle.dumps({"w": np.ones(1), "trap": doubled}))["w"].numpy() == 1


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at, other, length = rng.randrange(len(data)), rng.randrange(len(data)), rng.choice([1, 2, 8, 40])
        changes = [bytes([rng.randrange(256)]), data[other : other + length], b"", rng.choice([b"N", b"]", b")", b"2"])]
        data[at : at + rng.choice([0, 1, 1, length])] = rng.choice(changes)
    return bytes(data)


def test_mutations_give_a_checkpoint_or_its_error():
    rng, opened = random.Random(0), 0
    for data in samples().values():
        for _ in range(200):
            with contextlib.suppress(lazyckpt.CheckpointError):
                opened += exercise(mutated(data, rng)) is not None
    assert opened > 50
