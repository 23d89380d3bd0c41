"""The shortcut must give exactly what the general loop gives, on honest pickles and on damaged ones."""

import collections
import io
import random
import zipfile

import pytest
import torch

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._checkpoint.checkpoint import table_of
from lazyckpt._formats.containers.pickle.vocabulary import Vocabulary
from lazyckpt._index.records import Record
from tests.reference import rezip

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def random_state(rng):
    shapes = [(), (3,), (2, 3), (300, 1), (1, 2, 3), (2, 1, 2, 1), (0,)]
    dtypes = [torch.float32, torch.bfloat16, torch.uint16, torch.uint32, torch.complex64]
    shapes, dtypes, made = rng.sample(shapes, 2), rng.sample(dtypes, 2), []

    def tensor():
        if made and rng.random() < 0.15:
            old = rng.choice(made)
            return rng.choice([old, old.detach(), old.detach().reshape(-1)[1:], old.detach().conj()])
        new = torch.zeros(rng.choice(shapes), dtype=rng.choice(dtypes))
        if new.is_floating_point() and rng.random() < 0.3:
            new = torch.nn.Parameter(new, rng.random() < 0.5)
        made.append(new)
        return new

    names = [rng.choice(["proj.", "é", "r", "j", "x" * 260, "h\x02(("]) + str(n) for n in range(70)]
    return {
        "model": collections.OrderedDict((name, tensor()) for name in names),
        "shared names": {name: tensor() for name in rng.sample(names, 20)},
        "list": [rng.choice([tensor(), "text", 3]) for _ in range(30)],
        "nested": {n: {"step": tensor(), "mean": tensor()} for n in range(10)},
    }


def describe(node, seen):
    """All that was parsed, identities included."""
    if isinstance(node, Record | dict | list | lazyckpt.Opaque):
        if id(node) in seen:
            return seen[id(node)]
        seen[id(node)] = len(seen)
    if isinstance(node, Record):
        where = node.blob and (getattr(node.blob, "name", None), node.offset, node.strides)
        parts = node.encoding and (type(node.encoding), describe(node.encoding.parts, seen))
        return node.dtype, node.shape, where, parts, node.device, node.requires_grad, node.kind
    if isinstance(node, dict):
        return type(node), [(describe(key, seen), describe(value, seen)) for key, value in node.items()]
    if isinstance(node, list | tuple):
        return type(node), [describe(item, seen) for item in node]
    if isinstance(node, lazyckpt.Opaque):
        return node.name, describe((node.args, node.state), seen)
    return repr(node)


def parse(data, monkeypatch, with_shortcut):
    """The result, and the number of calls that the general loop made."""
    calls, call = [], Vocabulary.call
    with monkeypatch.context() as patch:
        patch.setattr(tuning, "min_pickle_for_shortcut", 0 if with_shortcut else 2**60)
        patch.setattr(Vocabulary, "call", lambda *args: calls.append(1) or call(*args))
        try:
            checkpoint = lazyckpt.open(data)
        except lazyckpt.CheckpointError:
            return "refused", len(calls)
    return (describe(table_of(checkpoint).index.tree, {}), list(checkpoint), checkpoint.globals), len(calls)


def saved_bytes(rng, protocol):
    buffer = io.BytesIO()
    torch.save(random_state(rng), buffer, pickle_protocol=protocol)
    return buffer.getvalue()


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_on_what_torch_writes(monkeypatch, protocol):
    for seed in range(15):
        data = saved_bytes(random.Random(seed), protocol)
        (fast, few), (slow, many) = parse(data, monkeypatch, True), parse(data, monkeypatch, False)
        assert fast == slow != "refused", seed
        assert few < many * 0.85, seed


@pytest.mark.parametrize("protocol", [2, 4])
def test_on_altered_pickles(monkeypatch, protocol):
    rng = random.Random(protocol)
    data = saved_bytes(rng, protocol)
    original = zipfile.ZipFile(io.BytesIO(data)).read("archive/data.pkl")
    starts = [at for at in range(len(original)) if original[at] in b"rj\x94K"]
    opened = 0
    for turn in range(300):
        pickle, at = bytearray(original), rng.choice(starts)
        if turn % 3 == 0:
            pickle[at + rng.randrange(3) - 2] = rng.choice([0, 1, 2, 3, 0x85, 0x86, 0x88, rng.randrange(256)])
        elif turn % 3 == 1:  # fetch a slot that a run fills, as the pickle's value
            pickle[-1:] = rng.choice(
                [b"j%b." % rng.randrange(1100).to_bytes(4, "little"), b"g%d\n." % rng.randrange(1100)]
            )
        elif pickle[at] == ord("r"):  # write to another slot, perhaps one that is in use
            pickle[at + 1 : at + 3] = rng.randrange(rng.choice([20, 1100])).to_bytes(2, "little")
        altered = rezip(io.BytesIO(data), io.BytesIO(), lambda n, d, new=pickle: (n, new if n.endswith("pkl") else d))
        fast, slow = (parse(altered.getvalue(), monkeypatch, flag)[0] for flag in (True, False))
        assert fast == slow, turn
        opened += slow != "refused"
    assert opened > 100
