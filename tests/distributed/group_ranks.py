"""One rank of test_group.py: `python -m tests.distributed.group_ranks FOLDER RANK SIZE URL`. It runs every case."""

import json
import sys
import traceback
import tracemalloc
from datetime import timedelta
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

import lazyckpt
from lazyckpt._base.tuning import tuning
from lazyckpt._distributed import assign, reading
from lazyckpt._engine.gpu import registry
from lazyckpt._engine.gpu.copier import DeviceCopier
from lazyckpt._formats.safetensors.writer import Safetensors
from lazyckpt._save.distributed import dtensors
from tests.distributed.ranks import build, fsdp, tensor_parallel, whole

CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def large():
    """About 30 MB, with small tensors between the large ones."""
    generator = torch.Generator().manual_seed(0)
    shapes = {"weight": (1201, 2050), "bias": (1201, 4)}
    return {f"{n}.{name}": torch.randn(shape, generator=generator) for n in range(3) for name, shape in shapes.items()}


def assorted():
    values = torch.randn(37, 50, generator=torch.Generator().manual_seed(1))
    tensors = {
        "w": values,
        "half": values.bfloat16(),
        "turned": values.clone().T,
        "cube": values.reshape(37, 5, 10) + 1,
    }
    return tensors | {"tied": values, "step": torch.tensor(7), "none": torch.empty(0, 3), "mask": values > 0}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class Rank:
    def __init__(self, folder, url):
        self.folder, self.url = folder, url
        self.rank, self.size, self.group = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
        self.mesh = init_device_mesh("cpu", (self.size,))

    def spread(self, values, *placements, mesh=None):
        return distribute_tensor(values, mesh or self.mesh, placements, src_data_rank=None)

    def fill_shards(self, name, placement):
        expected = {name: self.spread(values, placement) for name, values in large().items()}
        into = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        lazyckpt.materialize(lazyckpt.open(f"{self.url}/{name}"), into=into, group=self.group)
        for name, tensor in into.items():
            assert_same(tensor.to_local(), expected[name].to_local())


@case
def replicas(me, patch):
    patch.setattr(tuning, "group_round", 5 << 20)
    assert_same(lazyckpt.open(f"{me.url}/replicas.safetensors").load("torch", group=me.group), large())
    assert_same(lazyckpt.open(f"{me.url}/replicas.pt").load("torch", group=me.group), large())


@case
def deltas(me, patch):
    patch.setattr(tuning, "group_piece", 1 << 16)
    old, new, delta = {"w": torch.zeros(1 << 20)}, {"w": torch.arange(float(1 << 20))}, me.folder / "delta"
    if me.rank == 0:
        lazyckpt.save(old, me.folder / "old.pt")
        lazyckpt.save(new, me.folder / "new.pt")
        lazyckpt.save(new, delta, base=old)
    dist.barrier()
    assert_same(lazyckpt.open(me.folder / "old.pt").apply_delta(delta).load("torch", group=me.group), new)
    with pytest.raises(lazyckpt.CheckpointError, match="the base is not"):
        lazyckpt.open(me.folder / "new.pt").apply_delta(delta).load("torch", group=me.group)


@case
def columns(me, patch):
    me.fill_shards("columns.safetensors", Shard(1))


@case
def rows(me, patch):
    exchange, received = reading.Group.exchange, []

    def counting(self, sends, receives):
        received.extend(part.room for parts in receives for part in parts)
        exchange(self, sends, receives)

    patch.setattr(reading.Group, "exchange", counting)
    me.fill_shards("rows.safetensors", Shard(0))
    assert sum(received) < 100_000  # the small tensors alone


@case
def modules(me, patch):
    expected = torch.load(me.folder / "model.pt")
    for shard in (fsdp, tensor_parallel, lambda *_: None):
        with torch.device("meta"):
            model = build()
        shard(model, me.mesh)
        assert lazyckpt.open(me.folder / "model.pt").load_into(model, group=me.group) == ([], [], [])
        assert model[3].weight is model[2].weight
        assert_same({name: whole(tensor) for name, tensor in model.state_dict().items()}, dict(expected))


@case
def any_slices_types_and_devices(me, patch):
    patch.setattr(tuning, "group_piece", 600)
    patch.setattr(tuning, "group_round", 2000)
    patch.setattr(registry, "copier_for", lambda device: DeviceCopier(device) if device.index == 0 else None)
    layout_of, expected, rank = assign.RecordLayout.of, assorted(), me.rank
    patch.setattr(assign.RecordLayout, "of", lambda record: layout_of(record)._replace(is_small=False))
    keys = [..., np.s_[rank:, rank::3], [3, 30, 3, rank], np.s_[None, 5, [4, rank, 2]], np.s_[: 4 * rank], np.s_[2, 3]]
    for source in ("assorted.pt", "assorted.zarr", "assorted-dcp"):
        checkpoint = lazyckpt.open(me.folder / source)
        if rank == 1:
            checkpoint["w"].numpy()  # which settles an offset on this rank alone
        assert_same(checkpoint.load("torch", group=me.group), expected)
        lazy = {name: checkpoint[name] for name in ("w", "half", "turned", "cube")}

        def taken(tensors):
            parts = [tensors[name][key] for name in lazy for key in keys]  # noqa: B023
            return [*parts, tensors["cube"].permute(2, 0, 1)[rank], tensors["w"][:, rank : rank + 9].reshape(-1)]

        for device, dtype in ((None, None), (None, torch.float16), ("cpu:0", None), ("cpu:0", torch.float64)):
            found = lazyckpt.materialize(taken(lazy), "torch", device=device, dtype=dtype, group=me.group)
            assert_same(found, [each.to(dtype or each.dtype) for each in taken(expected)])


@case
def encoded_tensors_are_shared(me, patch):
    for source in ("large.zarr", "large-dcp"):
        checkpoint = lazyckpt.open(me.folder / source)
        assert_same(checkpoint.load("torch", group=me.group), large())
        assert checkpoint.stats.bytes_read < 0.5 * checkpoint.nbytes, source


@case
def what_only_looks_alike_is_not_shared(me, patch):
    lazy, values = lazyckpt.open(me.folder / "assorted.pt")["w"], assorted()["w"]
    joined = lazyckpt.concatenate([lazy[me.rank :][:2], lazy[9:12]])
    found = lazyckpt.materialize([joined, lazyckpt.defer(_plus_rank, lazy)], "torch", group=me.group)
    assert_same(found, [torch.cat([values[me.rank :][:2], values[9:12]]), values + me.rank])


def _plus_rank(array):
    return array + np.float32(dist.get_rank())


def _fail(*_, **__):
    raise OSError("the disk is on fire")


@case
def errors_in_reading(me, patch):
    is_odd, checkpoint = me.rank == 1, lazyckpt.open(me.folder / "assorted.pt")
    with pytest.raises(ValueError, match=r"assorted.pt.* on rank 0, and .*other.pt.* on rank 1"):
        lazyckpt.open(me.folder / ("other.pt" if is_odd else "assorted.pt")).load(group=me.group)
    with pytest.raises(ValueError, match="'half' is .* on rank 0, and absent on rank 1"):
        checkpoint.select("w", "w" if is_odd else "half").load(group=me.group)
    with pytest.raises(ValueError, match="not a framework"):
        checkpoint.load("tf" if is_odd else "torch", group=me.group)
    with pytest.raises(ValueError, match="same call"):
        lazyckpt.save({}, me.folder / "x.pt", group=me.group) if is_odd else checkpoint.load(group=me.group)
    with pytest.raises(RuntimeError, match="does not fit"):
        lazyckpt.open(me.folder / "model.pt").load_into(build()[: 4 if is_odd else 5], group=me.group)
    for step in ("fill", "_take", "_put", "execute"):
        with pytest.MonkeyPatch.context() as failing, pytest.raises(OSError, match="on fire"):
            failing.setattr(reading, step, _fail if is_odd else getattr(reading, step))
            lazyckpt.open(me.folder / "model.pt").load(group=me.group)
    with pytest.raises(TypeError, match="process group"):
        checkpoint.load(group=me.mesh)
    assert_same(checkpoint.load("torch", group=me.group), assorted())


@case
def saving_placements(me, patch):
    values = assorted()
    tall, wide = init_device_mesh("cpu", (me.size, 1)), init_device_mesh("cpu", (1, me.size))
    rows = me.spread(values["w"], Shard(0))
    tensors = {
        "rows": rows,
        "tied": rows.detach(),
        "columns": me.spread(values["half"], Shard(1)),
        "replica": me.spread(values["cube"], Replicate()),
        "strided": me.spread(values["w"][:12], _StridedShard(0, split_factor=2)),
        "short": me.spread(values["mask"][:1], Shard(0)),
        "none": me.spread(values["none"], Shard(1)),
        "step": me.spread(values["step"], Replicate()),
        "tall": me.spread(values["cube"], Shard(2), Shard(0), mesh=tall),
        "wide": me.spread(values["cube"], Replicate(), Shard(1), mesh=wide),
    }
    sources = ["w", "w", "half", "cube", "w", "mask", "none", "step", "cube", "cube"]
    expected = {name: values[source] for name, source in zip(tensors, sources)}
    expected |= {
        "strided": values["w"][:12],
        "short": values["mask"][:1],
        "plain": torch.zeros(900),
        "lazy": values["w"],
    }
    tensors |= {"plain": torch.zeros(900), "lazy": lazyckpt.open(me.folder / "assorted.pt")["w"]}

    write, wrote = Safetensors.write, []
    patch.setattr(Safetensors, "write", lambda *args: (wrote.append(1), write(*args)))
    for _ in range(2):  # the second replaces the first
        *shards, index = lazyckpt.save(tensors, f"{me.folder}/placed/", max_shard_size=8000, group=me.group)
        assert_same({name: each for shard in shards for name, each in load_file(shard).items()}, expected)
        assert sorted(map(str, (me.folder / "placed").iterdir())) == sorted([*shards, index])
    assert 0 < len(wrote) < len(shards) * 2
    lazyckpt.save({"epoch": 3, "state": tensors}, me.folder / "placed.pt", group=me.group)
    found = torch.load(me.folder / "placed.pt")
    assert_same(found, {"epoch": 3, "state": expected})
    assert found["state"]["tied"].data_ptr() == found["state"]["rows"].data_ptr()
    lazyckpt.save(tensors, me.folder / "placed.zarr", dtype="float16", group=me.group)
    assert_same(lazyckpt.open(me.folder / "placed.zarr")["rows"].torch(), values["w"].half())
    lazyckpt.save(tensors, me.folder / "shards.pt", max_shard_size=8000, manifest=True, group=me.group)
    assert_same(lazyckpt.open(me.folder / "shards.yaml").load("torch"), expected)


@case
def saving_fsdp(me, patch):
    torch.manual_seed(0)
    fsdp(model := build(), me.mesh)
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.ones(2, 700)).sum().backward()
    optimizer.step()
    weights, moments = get_state_dict(model, optimizer)
    lazyckpt.save({"model": weights, "optimizer": moments}, me.folder / "fsdp.pt", group=me.group)
    found = torch.load(me.folder / "fsdp.pt")
    assert_same(dict(found["model"]), {name: whole(tensor) for name, tensor in weights.items()})
    assert found["optimizer"]["param_groups"] == moments["param_groups"]
    for name, state in moments["state"].items():
        assert_same(found["optimizer"]["state"][name], {key: whole(tensor) for key, tensor in state.items()})


@case
def saving_holds_little(me, patch):
    tensor = DTensor.from_local(torch.ones(2000, 1).expand(2000, 12_000), me.mesh, [Shard(0)])  # 288 MB in all
    tracemalloc.start()  # which sees numpy's buffers
    (path,) = lazyckpt.save({"w": tensor}, me.folder / "big.safetensors", group=me.group)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150e6
    assert lazyckpt.open(path)["w"][::500].numpy().all()


@case
def errors_in_saving(me, patch):
    is_odd, folder = me.rank == 1, me.folder / "kept"
    old = {str(n): me.spread(torch.full((30, 30), float(n)), Shard(n % 2)) for n in range(6)}
    new = {name: tensor + 1 for name, tensor in old.items()}

    def save(tensors, dest=f"{folder}/", **options):
        return lazyckpt.save(tensors, dest, max_shard_size=4000, group=me.group, **options)

    before = {path: Path(path).read_bytes() for path in save(old)}
    for owner, step in ((Safetensors, "write"), (dtensors, "_take"), (dtensors, "_put")):
        for rank in (0, 2):
            with pytest.MonkeyPatch.context() as failing, pytest.raises(OSError, match="on fire"):
                failing.setattr(owner, step, _fail if me.rank == rank else getattr(owner, step))
                save(new)
            assert {str(path): path.read_bytes() for path in folder.iterdir()} == before
    with pytest.raises(FileExistsError):
        save(new, overwrite=False)
    with pytest.raises(ValueError, match="'extra' is absent on rank 0"):
        save(new | ({"extra": torch.ones(1)} if is_odd else {}))
    with pytest.raises(ValueError, match="the destination is"):
        save(new, f"{folder}{me.rank}/")
    with pytest.raises(ValueError, match="holds no part"):
        save({"w": DTensor.from_local(torch.ones(3), me.mesh, [Partial()])})
    with pytest.raises(TypeError, match="pass group="):
        lazyckpt.save(new, f"{folder}/")
    pair = dist.new_group([1, 2])
    if me.rank:
        with pytest.raises(ValueError, match="all the ranks of its mesh"):
            lazyckpt.save(new, f"{folder}/", group=pair)
        assert_same(lazyckpt.open(me.folder / "assorted.pt").load("torch", group=pair), assorted())
    assert {str(path): path.read_bytes() for path in folder.iterdir()} == before


@case
def what_differs_between_ranks_is_refused(me, patch):
    path, odd, lazy = me.folder / "agreed.pt", me.rank // 2, lazyckpt.open(me.folder / "assorted.pt")["w"]
    values = [
        odd,
        [1, odd],
        {odd},
        torch.full((3,), odd),
        np.full(3, odd),
        lazy[odd],
        lazyckpt.defer(np.add, lazy, np.full(1, odd, "f4")),
    ]
    for value in values:
        with pytest.raises(ValueError, match="'state.seed' differs between rank 0 and rank 2"):
            lazyckpt.save({"state": {"seed": value}}, path, group=me.group)
    with pytest.raises(ValueError, match="'row' differs"):
        lazyckpt.save(lazyckpt.Checkpoint({"row": lazy[odd]}), path, group=me.group)
    assert not path.exists()
    equal = lazyckpt.open(me.folder / ("other.pt" if odd else "assorted.pt"))["w"]
    lazyckpt.save({"w": equal, "loss": float("nan"), "seen": set("abcdef")}, path, group=me.group)
    assert_same(torch.load(path)["w"], assorted()["w"])


@case
def saving_in_the_background(me, patch):
    tensor, spare = me.spread(assorted()["w"], Shard(1)), dist.new_group(backend="gloo")
    with pytest.raises(ValueError, match="new_group"):
        lazyckpt.save_async({"w": tensor}, me.folder / "later.pt", group=me.group)
    with pytest.raises(TypeError, match="holds only tensors"):
        lazyckpt.save_async({"w": tensor, "epoch": 1}, me.folder / "later.safetensors", group=spare)
    futures = []
    for step in range(3):
        futures.append(lazyckpt.save_async({"w": tensor, "tied": tensor}, me.folder / f"{step}.pt", group=spare))
        tensor.mul_(2).full_tensor()  # training goes on, and communicates
    for step, future in enumerate(futures):
        assert_same(torch.load(*future.result()), dict.fromkeys(("w", "tied"), assorted()["w"] * 2**step))


def write_inputs(folder):
    for name in ("replicas.safetensors", "columns.safetensors", "rows.safetensors", "large.zarr"):
        lazyckpt.save(large(), folder / name)
    for name, tensors in {"replicas": large(), "model": build().state_dict(), "assorted": assorted()}.items():
        torch.save(tensors, folder / f"{name}.pt")
    torch.save(assorted(), folder / "other.pt")
    lazyckpt.save(assorted(), folder / "assorted.zarr")
    dcp.save(assorted(), checkpoint_id=folder / "assorted-dcp", no_dist=True)
    dcp.save(large(), checkpoint_id=folder / "large-dcp", no_dist=True)


def main(folder, rank, size, url):
    store = dist.FileStore(str(folder / "store"), size)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(seconds=90))
    me, report = Rank(folder, url), {}
    for name, function in CASES.items():
        try:
            with pytest.MonkeyPatch.context() as patch:
                function(me, patch)
            report[name] = ""
        except (Exception, pytest.fail.Exception):
            report[name] = traceback.format_exc()
        (folder / f"{rank}.json").write_text(json.dumps(report))
        dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
