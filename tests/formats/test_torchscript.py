import enum
import io

import pytest
import torch

import lazyckpt
from tests.reference import assert_reads_as, assert_same
from tests.samples.torch_formats import SCRIPTED_LINEAR

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning", "ignore::FutureWarning")
needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot write TorchScript")


def scripted(module, **options):
    module = module if isinstance(module, torch.jit.ScriptModule) else torch.jit.script(module)
    torch.jit.save(module, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


class Mode(enum.Enum):
    FAST = 1


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
        self.register_buffer("mean", torch.rand(3, 2).half().T)

    def forward(self, x):
        return self.layers(x)


class Attributes(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.listed, self.table = torch.rand(2), [torch.rand(1)], {"k": torch.rand(3)}
        self.coo, self.csr = torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()
        self.quantized = torch.quantize_per_tensor(torch.rand(4), 0.1, 2, torch.qint8)
        self.sizes, self.rates, self.flags, self.words = [1, 2], [0.5], [True], ["a"]
        self.mode, self.where, self.root = Mode.FAST, torch.device("cpu"), 2j

    def forward(self, x):
        return x


def test_a_stored_file_opens_whatever_torch_is_installed():
    checkpoint = lazyckpt.open(SCRIPTED_LINEAR)
    assert (checkpoint.format, checkpoint.metadata["extra_files"]) == ("torchscript", {"note": "text"})
    assert_reads_as(checkpoint, {"weight": torch.arange(6.0).reshape(3, 2), "bias": torch.tensor([0.5, -1, 2])})


@needs_jit
def test_parameters_buffers_and_extra_files():
    data = scripted(Net(), _extra_files={"config.json": "{}", "blob": b"\xff"})
    checkpoint = lazyckpt.open(data)
    assert checkpoint.format == "torchscript"
    assert_reads_as(checkpoint, torch.jit.load(io.BytesIO(data)).state_dict())
    assert checkpoint.metadata["extra_files"] == {"config.json": "{}", "blob": b"\xff"}
    assert checkpoint.metadata["version"].isdigit()
    assert (checkpoint.tree.name.rpartition(".")[2], checkpoint.tree.state["training"]) == ("Net", True)
    assert list(checkpoint.under("layers.0")) == ["weight", "bias"]


@needs_jit
def test_attributes():
    module = Attributes()
    checkpoint = lazyckpt.open(scripted(module))
    expected = {"plain": module.plain, "listed.0": module.listed[0], "table.k": module.table["k"]}
    expected |= {"coo": torch.eye(3), "csr": torch.eye(3), "quantized": module.quantized.dequantize()}
    assert list(checkpoint) == list(expected)
    for name, tensor in expected.items():
        assert_same(checkpoint[name].numpy(), tensor)
    state = checkpoint.tree.state
    for name in ("sizes", "rates", "flags", "words", "where", "root"):
        assert state[name] == getattr(module, name)
    assert state["mode"].args == (1,)


@needs_jit
def test_a_frozen_module_has_its_weights_as_constants():
    data = scripted(torch.jit.freeze(torch.jit.script(Net().eval())))
    _, constants = torch.jit.load(io.BytesIO(data)).code_with_constants
    checkpoint = lazyckpt.open(data)
    assert len(checkpoint) > 1
    assert_reads_as(checkpoint.under("CONSTANTS"), constants.const_mapping)


@needs_jit
def test_a_traced_module_has_names_for_its_weights_alone():
    module = Net().eval()
    assert_reads_as(lazyckpt.open(scripted(torch.jit.trace(module, torch.ones(2, 4)))), module.state_dict())


@needs_jit
def test_a_row_of_a_large_tensor_reads_little():
    module = torch.nn.Linear(4096, 4096)
    checkpoint = lazyckpt.open(scripted(module))
    assert_same(checkpoint["weight"][2000].numpy(), module.weight[2000])
    assert checkpoint.stats.bytes_read < 2_000_000
