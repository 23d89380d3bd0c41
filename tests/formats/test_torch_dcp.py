import dataclasses
import itertools
import pickle
import random
import tracemalloc

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint import metadata, planner
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import lazyckpt
from tests.reference import assert_all_same, assert_reads_as, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class FromRanks(dcp.DefaultSavePlanner):
    """One rank's share of some tensors, so that torch's writer makes the files of several with no process group."""

    def __init__(self, tensors, boxes):
        super().__init__()
        self.tensors = tensors
        self.items = [
            planner.WriteItem(
                metadata.MetadataIndex(name, start),
                planner.WriteItemType.SHARD,
                tensor_data=planner.TensorWriteData(
                    metadata.ChunkStorageMetadata(torch.Size(start), torch.Size(shape)),
                    metadata.TensorProperties.create_from_tensor(tensor),
                    tensor.shape,
                ),
            )
            for name, tensor in tensors.items()
            for start, shape in boxes
        ]

    def resolve_data(self, item):
        chunk = item.tensor_data.chunk
        return self.tensors[item.index.fqn][tuple(slice(a, a + n) for a, n in zip(chunk.offsets, chunk.sizes))].clone()


def save_in_pieces(folder, tensors, boxes):
    """Each box goes to a rank of its own."""
    from torch.distributed.checkpoint.default_planner import create_default_global_save_plan

    planners = [FromRanks(tensors, [box]) for box in boxes]
    writer = dcp.FileSystemWriter(folder, sync_files=False)
    writer.set_up_storage_writer(True)
    local = [writer.prepare_local_plan(planner.SavePlan(each.items)) for each in planners]
    plans, described = create_default_global_save_plan(local)
    results = [writer.write_data(*pair).wait() for pair in zip(writer.prepare_global_plan(plans), planners)]
    writer.finish(described, results)
    return folder


def grid(*cuts):
    spans = itertools.product(*(itertools.pairwise(along) for along in cuts))
    return [([a for a, _ in span], [b - a for a, b in span]) for span in spans]


def edit(folder, change):
    described = pickle.loads((folder / ".metadata").read_bytes())
    change(described)
    (folder / ".metadata").write_bytes(pickle.dumps(described))


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 4)).sum().backward()
    optimizer.step()
    extra = {"list": [torch.ones(0, 2), {"half": torch.rand(3, 2).bfloat16().T}], "pair": (torch.ones(2), None)}
    return {"model": model.state_dict(), "optim": optimizer.state_dict(), "epoch": 3, "extra": extra}


@pytest.mark.parametrize("extensions", [None, [ZStandard()]])
def test_one_process(tmp_path, extensions):
    folder = tmp_path / "step"
    dcp.save(training_state(), storage_writer=dcp.FileSystemWriter(folder, _extensions=extensions), no_dist=True)
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    expected, checkpoint = torch.load(tmp_path / "whole.pt"), lazyckpt.open(folder)
    assert checkpoint.format == "torch-dcp"
    assert_reads_as(checkpoint, lazyckpt.open(tmp_path / "whole.pt").load("torch"))
    assert_all_same(checkpoint.under("model").load("torch"), expected["model"])
    assert checkpoint.tree["epoch"] == 3
    assert checkpoint.tree["optim"]["param_groups"] == expected["optim"]["param_groups"]
    described = dcp.FileSystemReader(folder).read_metadata()
    about = described.storage_meta
    assert checkpoint.metadata == {"version": described.version, "checkpoint_id": str(folder), "save_id": about.save_id}
    assert list(lazyckpt.open(folder / ".metadata")) == list(checkpoint)
    assert lazyckpt.verify(checkpoint)


def test_ranks_that_saved_without_collectives(tmp_path):
    tensor = torch.rand(4, 2)
    for rank, box in enumerate(grid([0, 1, 4], [0, 2])):
        part = save_in_pieces(tmp_path / str(rank), {"w": tensor}, [box])
        edit(part, lambda described, rank=rank: move(described, f"{rank}/__0_0.distcp"))
        (part / ".metadata").rename(tmp_path / f"__{rank}.metadata")
    assert_reads_as(lazyckpt.open(tmp_path), {"w": tensor})


def move(described, path):
    for info in described.storage_data.values():
        info.relative_path = path


def test_any_slice_of_uneven_pieces(tmp_path):
    tensor = torch.rand(9, 7, 5)
    folder = save_in_pieces(tmp_path / "step", {"w": tensor}, grid([0, 1, 5, 9], [0, 4, 7], [0, 2, 5]))
    dcp_to_torch_save(folder, tmp_path / "whole.pt")
    checkpoint, rng = lazyckpt.open(folder), random.Random(0)
    assert_reads_as(checkpoint, torch.load(tmp_path / "whole.pt"))
    lazy, array = pickle.loads(pickle.dumps(checkpoint["w"])), tensor.numpy()
    assert (bytes(lazy.raw()), lazy.stored_nbytes) == (array.tobytes(), array.nbytes)
    for _ in range(200):
        ends = [None, *range(-9, 9)]
        index = [slice(rng.choice(ends), rng.choice(ends), rng.choice([1, 2, 3, -1, -4])) for _ in range(3)]
        index[rng.randrange(3)] = rng.choice([3, [4, 0, 4, 2], slice(None)])
        assert_same(lazy[tuple(index)].numpy(), array[tuple(index)])
    assert_same(lazy[[8, 0, 3]][:, :, [4, 1]].T.numpy(), array[[8, 0, 3]][:, :, [4, 1]].T)


def test_a_row_reads_only_its_part_of_the_pieces_it_touches(tmp_path, s3):
    big = torch.rand(4096, 4096)
    folder = save_in_pieces(tmp_path / "step", {"big": big}, grid([0, 2048, 4096], [0, 2048, 4096]))
    assert_same(lazyckpt.open(folder)["big"].numpy(), big)
    (folder / "__0_0.distcp").unlink()
    for source in (folder, s3.put(folder)):
        checkpoint = lazyckpt.open(source)
        assert_same(checkpoint["big"][3000].numpy(), big[3000])
        assert checkpoint.stats.bytes_read < 2_000_000
        with pytest.raises(FileNotFoundError, match="__0_0.distcp"):
            checkpoint["big"][0].numpy()


def test_a_small_piece_that_is_wanted_whole_costs_one_request_even_if_it_is_columns(tmp_path, s3):
    tensor = torch.rand(4096, 256)
    folder = save_in_pieces(tmp_path / "step", {"w": tensor}, grid([0, 4096], range(0, 257, 16)))
    for read in (lambda lazy: lazy.torch(), lambda lazy: saved_again(lazy, tmp_path)):
        checkpoint = lazyckpt.open(s3.put(folder))
        before = checkpoint.stats.requests
        assert_same(read(checkpoint["w"]), tensor)
        assert checkpoint.stats.requests - before == 16


def saved_again(lazy, tmp_path):
    (path := tmp_path / "again.pt").unlink(missing_ok=True)
    lazyckpt.save({"w": lazy}, path)
    return torch.load(path)["w"]


@pytest.mark.parametrize("rows", [4, 100, 300, 10_000])
def test_neighbours_in_a_file_share_a_request_for_their_headers(tmp_path, s3, rows):
    tensors = {f"w{n}": torch.rand(rows, 4) for n in range(20)}
    folder = save_in_pieces(tmp_path / "step", tensors, grid([0, rows // 2, rows], [0, 4]))
    checkpoint = lazyckpt.open(s3.put(folder))
    before = checkpoint.stats.requests
    found = lazyckpt.materialize({name: lazy[1:-1] for name, lazy in checkpoint.items()}, "torch")
    assert_all_same(found, {name: tensor[1:-1] for name, tensor in tensors.items()})
    assert checkpoint.stats.requests - before <= 2 * (2 * 20 + 1)


@pytest.mark.parametrize("extensions", [None, [ZStandard()]])
def test_remote_pieces_of_any_layout(tmp_path, s3, extensions):
    base = torch.rand(6, 5, 4)
    tensors = {
        "permuted": base.permute(2, 0, 1),
        "scalar": torch.tensor(7),
        "half": base.bfloat16(),
        "mask": base > 0.5,
    }
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(tmp_path / "step", _extensions=extensions), no_dist=True)
    url = s3.put(tmp_path / "step")
    assert_all_same(lazyckpt.open(url).load("torch"), {name: each.contiguous() for name, each in tensors.items()})
    assert_same(lazyckpt.open(url)["permuted"][::-1].T.numpy(), tensors["permuted"].numpy()[::-1].T)
    assert_same(lazyckpt.open(url)["permuted"][[3, 1], 2:].numpy(), tensors["permuted"].numpy()[[3, 1], 2:])
    assert_same(lazyckpt.open(url)["half"].astype("float32").torch(), base.bfloat16().float())


def test_a_remote_piece_whose_values_are_in_its_pickle(tmp_path, s3):
    array = np.arange(6, dtype=np.float32)
    folder = save_in_pieces(tmp_path / "step", {"w": torch.zeros(6)}, grid([0, 6]))
    torch.save(array, file := folder / "__0_0.distcp")
    edit(folder, lambda described: setattr(*described.storage_data.values(), "length", file.stat().st_size))
    assert_same(lazyckpt.open(s3.put(folder))["w"].numpy(), array)


def test_converting_compressed_pieces_lets_each_one_go(tmp_path):
    tensors = {f"w{n}": torch.rand(1024, 256) for n in range(96)}
    dcp.save(tensors, storage_writer=dcp.FileSystemWriter(tmp_path / "step", _extensions=[ZStandard()]), no_dist=True)
    tracemalloc.start()
    try:
        lazyckpt.convert(tmp_path / "step", tmp_path / "whole.pt")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert_all_same(torch.load(tmp_path / "whole.pt"), tensors)
    assert peak < 48 << 20


def share_chunks(described):
    """So that the pickle fetches objects that the shortcut made, late and early ones."""
    entries = list(described.state_dict_metadata.values())
    for number in range(11, len(entries), 11):
        entries[number].chunks = list(entries[number - 1 - number % 7].chunks)


@pytest.mark.parametrize("change", [lambda described: None, share_chunks])
def test_metadata_of_many_pieces(tmp_path, change):
    """It is long enough for the shortcut, and has several frames."""
    tensors = {f"layer.{n}.é": torch.rand(300, 1, 2, 2) for n in range(100)}
    folder = save_in_pieces(tmp_path, tensors, grid([0, 1, 2, 106, 256, 300], [0, 1], [0, 1, 2], [0, 2]))
    edit(folder, change)
    assert (folder / ".metadata").stat().st_size > 2**17
    some = list(tensors)[::11]
    checkpoint = lazyckpt.open(folder)
    assert list(checkpoint) == list(tensors)
    assert_all_same({name: checkpoint[name].torch() for name in some}, {name: tensors[name] for name in some})


def test_plain_values_share_a_request(tmp_path, s3):
    values = {f"n{number}": number for number in range(200)}
    dcp.save(values, checkpoint_id=tmp_path / "step", no_dist=True)
    checkpoint = lazyckpt.open(s3.put(tmp_path / "step"))
    assert checkpoint.tree == values
    assert checkpoint.stats.requests <= 10


@pytest.mark.parametrize(
    ("boxes", "cause"),
    [
        ([([0], [2]), ([3], [3])], "no piece"),
        ([([0], [4]), ([3], [3])], "overlap"),
        ([([0], [3]), ([2], [3])], "overlap"),
    ],
)
def test_pieces_that_do_not_tile_give_no_values(tmp_path, boxes, cause):
    tensor = lazyckpt.open(save_in_pieces(tmp_path, {"w": torch.arange(6)}, boxes))["w"]
    assert tensor[:2].numpy().tolist() == [0, 1]
    with pytest.raises(lazyckpt.FormatError, match=cause):
        tensor.numpy()


def retype(described):
    entry = described.state_dict_metadata["w"]
    entry.properties = dataclasses.replace(entry.properties, dtype=torch.float64)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda described: move(described, "../other"), "not within its folder"),
        (lambda described: move(described, "/etc/hostname"), "not within its folder"),
        (lambda described: described.storage_data.clear(), "does not say where"),
        (lambda described: setattr(described, "storage_data", 1), "not the metadata"),
        (lambda described: setattr(described.state_dict_metadata["w"], "size", torch.Size([2])), "does not fit"),
        (lambda described: move(described, "__0_0.distcp"), "share their bytes"),
        (retype, "not the tensor that the metadata describes"),
    ],
)
def test_metadata_that_lies(tmp_path, change, cause):
    edit(save_in_pieces(tmp_path, {"w": torch.arange(6)}, grid([0, 3, 6])), change)
    with pytest.raises(lazyckpt.FormatError, match=cause):
        lazyckpt.open(tmp_path).load()


@pytest.mark.parametrize("is_remote", [False, True])
def test_a_damaged_piece_fails_verify_and_convert(tmp_path, s3, is_remote):
    folder = save_in_pieces(tmp_path / "step", {"w": torch.full((6,), 7.0)}, grid([0, 3, 6]))
    file = folder / "__1_0.distcp"
    file.write_bytes(file.read_bytes().replace(np.float32(7).tobytes(), bytes(4), 1))
    source = s3.put(folder) if is_remote else folder
    assert not lazyckpt.verify(lazyckpt.open(source))
    with pytest.raises(lazyckpt.IntegrityError, match=r"__1_0\.distcp.*'w'.*crc32"):
        lazyckpt.convert(source, tmp_path / "out.pt")
    lazyckpt.convert(source, tmp_path / "out.pt", check=False)
    assert torch.load(tmp_path / "out.pt")["w"].tolist() == [7, 7, 7, 0, 7, 7]
