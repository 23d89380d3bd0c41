import io
import zipfile

import pytest
import torch

import lazyckpt
from tests.reference import assert_all_same, assert_reads_as, rezip


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = torch.nn.Embedding(5, 4), torch.nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        flat = torch.randn(40).bfloat16()
        self.register_buffer("flat", flat)
        self.register_buffer("turned", flat[8:24].view(4, 4).T)
        self.register_buffer("steps", torch.tensor(3))
        self.constant = torch.rand(5)

    def forward(self, tokens):
        return self.head(self.embed(tokens) @ self.turned.float()) * self.steps + self.constant + self.flat[0]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    path = tmp_path_factory.mktemp("export") / "model.pt2"
    torch.export.save(torch.export.export(Model(), (torch.tensor([1, 2]),)), path)
    loaded = torch.export.load(path)
    return path, {**loaded.state_dict, **loaded.constants}


@pytest.mark.parametrize("compression", [None, zipfile.ZIP_DEFLATED])
def test_weights_buffers_and_constants(exported, tmp_path, compression):
    path, expected = exported
    checkpoint = lazyckpt.open(rezip(path, tmp_path / "again", compression=compression) if compression else path)
    assert checkpoint.format == "torch-export"
    assert "constant" in expected
    assert_reads_as(checkpoint, expected)
    loaded = checkpoint.load("torch")
    assert loaded["head.weight"] is loaded["embed.weight"]
    assert lazyckpt.verify(checkpoint).ok


def test_several_programs_are_each_under_their_name(exported, tmp_path):
    from torch.export.pt2_archive._package import package_pt2

    path, expected = exported
    package_pt2(tmp_path / "two.pt2", exported_programs=dict.fromkeys(["encoder", "decoder"], torch.export.load(path)))
    checkpoint = lazyckpt.open(tmp_path / "two.pt2")
    for name in ("encoder", "decoder"):
        assert_all_same(checkpoint.under(name).load(), expected)


@pytest.mark.parametrize(
    "members",
    [
        ("serialized_exported_program.json", "serialized_state_dict.pt", "serialized_constants.pt"),
        ("m/archive_format", "m/data/weights/model.pt", "m/data/constants/model.pt"),
    ],
)
def test_the_layouts_of_earlier_versions(saved, members):
    weights, constants = {"w": torch.rand(3, 2).T}, {"c": torch.arange(3)}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, data in zip(members, (b"pt2", saved(weights).read_bytes(), saved(constants).read_bytes())):
            archive.writestr(name, data)
    assert_reads_as(lazyckpt.open(buffer.getvalue()), weights | constants)
