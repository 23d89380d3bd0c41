"""Loading Dense and Many into a model: `load_into` beside `load_state_dict`, and what each rank reads under FSDP2."""

import os
import tempfile
from functools import partial

import torch
from torch import nn

import lazyckpt
from benchmarks import inputs
from benchmarks.harness import Entrant, peak_memory, race, resident

_MANY_ROOM = 1 << 29


def build(dtype: torch.dtype = torch.bfloat16, device: str = "cpu", like: str = "dense") -> nn.Module:
    """A module with an input's names and shapes. Its memory is touched, as that of an initialised model is."""
    model = nn.Module()
    for name, shape in inputs.SHAPES[like]().items():
        *path, leaf = name.split(".")
        module = model
        for part in path:
            if not hasattr(module, part):
                module.add_module(part, nn.Sequential())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(torch.zeros(shape, dtype=dtype, device=device)))
    return model


def with_lazyckpt(model: nn.Module, path: str) -> nn.Module:
    with lazyckpt.open(path) as checkpoint:
        checkpoint.load_into(model)
    return model


def with_torch(model: nn.Module, path: str, assign: bool = False, **options: bool) -> nn.Module:
    model.load_state_dict(torch.load(path, **options), assign=assign)
    return model


def with_safetensors(model: nn.Module, path: str, assign: bool = False, **options: str) -> nn.Module:
    from safetensors.torch import load_file

    model.load_state_dict(load_file(path, **options), assign=assign)
    return model


def digest(model: nn.Module) -> int:
    return inputs.digest((name, tensor.bfloat16()) for name, tensor in model.state_dict().items())


def added_memory(load, dtype: torch.dtype, path: str) -> tuple[int, int]:
    """The peak above the model itself, and the digest of the result."""
    model = build(dtype)
    before = resident()
    load(model, path)
    return resident("VmHWM") - before, digest(model)


def rank_reads(rank: int, size: int, axis: int, folder: str, path: str) -> None:
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard

    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", store=dist.FileStore(f"{folder}/store", size), rank=rank, world_size=size)
    model, mesh = build(device="meta"), init_device_mesh("cpu", (size,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, shard_placement_fn=lambda parameter: Shard(min(axis, parameter.ndim - 1)))
    before = resident()
    with lazyckpt.open(path) as checkpoint:
        checkpoint.load_into(model)
        read, peak = checkpoint.stats.bytes_read, resident("VmHWM") - before
    share = sum(parameter.to_local().nbytes for parameter in model.parameters())
    gathered = ((name, tensor.full_tensor()) for name, tensor in model.state_dict().items())
    if inputs.digest(gathered) != inputs.expected_digest("dense"):
        raise SystemExit("the gathered weights differ from the file's")
    for turn in range(size):
        if turn == rank:
            sizes = " | ".join(f"{nbytes / 1e6:,.0f} MB" for nbytes in (share, read, peak - share))
            print(f"| {('rows', 'columns')[axis]} | {rank + 1} of {size} | {sizes} | {read / share:.3f} |", flush=True)
        dist.barrier()
    dist.destroy_process_group()


def speed(turns: int) -> None:
    expected, model = inputs.expected_digest("dense"), build()
    pt, flat = inputs.path("dense", "pt"), inputs.path("dense", "safetensors")
    loaders = [
        ("lazyckpt, `load_into`", with_lazyckpt, pt),
        ("`torch.load(mmap=True)`, `load_state_dict`", partial(with_torch, mmap=True), pt),
        ("safetensors, `load_state_dict`", with_safetensors, flat),
    ]

    def reset(prepare, path) -> None:
        for parameter in model.parameters():
            parameter.detach().zero_()
        prepare(path)

    for state, prepare in {"cold": inputs.evict, "warm": inputs.warm}.items():
        entrants = [
            Entrant(name, partial(load, model, str(path)), before=partial(reset, prepare, path))
            for name, load, path in loaders
        ]
        race(
            f"Dense into a model, {state}",
            entrants,
            lambda filled: digest(filled) == expected,
            turns,
            room=inputs.DENSE_ROOM,
        )


def many(turns: int, device: str) -> None:
    """A meta model can only be assigned to. A mapped file is not assigned, since that would read nothing."""
    expected, model = inputs.expected_digest("many"), build(device=device, like="many")
    pt, flat = inputs.path("many", "pt"), inputs.path("many", "safetensors")
    loaders = [
        ("lazyckpt, `load_into`, safetensors", with_lazyckpt, flat),
        ("lazyckpt, `load_into`, torch's format", with_lazyckpt, pt),
        ("safetensors, `pread`, `assign=True`", partial(with_safetensors, assign=True, backend="pread"), flat),
    ]
    if device != "meta":
        loaders.append(("safetensors, mapped", with_safetensors, flat))

    def reset(path) -> None:
        for module in model.modules():
            for name, old in module._parameters.items():
                module._parameters[name] = nn.Parameter(torch.zeros(old.shape, dtype=old.dtype, device=device))
        inputs.warm(path)

    entrants = [
        Entrant(name, partial(load, model, str(path)), before=partial(reset, path)) for name, load, path in loaders
    ]
    title = f"Many into a {'meta ' * (device == 'meta')}model, warm"
    race(title, entrants, lambda filled: digest(filled) == expected, turns, room=_MANY_ROOM)


def memory() -> None:
    path = inputs.path("dense", "pt")
    print("\n### Peak memory beside the model, which Dense is loaded into\n")
    print("| Work | Cold | Warm |\n|---|--:|--:|")
    for name, load, dtype in (
        ("`load_into`", with_lazyckpt, torch.bfloat16),
        ("`load_into`, cast to float32", with_lazyckpt, torch.float32),
        ("`load_state_dict(torch.load(...))`", with_torch, torch.bfloat16),
    ):
        peaks = []
        for prepare in (inputs.evict, inputs.warm):
            prepare(path)
            _, (peak, found) = peak_memory(added_memory, load, dtype, str(path))
            if found != inputs.expected_digest("dense"):
                raise SystemExit(f"{name} gave a wrong result")
            peaks.append(f"{peak / 1e6:,.0f} MB")
        print(f"| {name} | {' | '.join(peaks)} |", flush=True)


def shards() -> None:
    path = str(inputs.path("dense", "pt"))
    print("\n### Dense under FSDP2\n\n| Split by | Rank | Its share | Read | Peak memory beside it | Read / share |")
    print("|---|--:|--:|--:|--:|--:|", flush=True)
    for size, axis in ((2, 0), (2, 1)):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(rank_reads, (size, axis, folder, path), size)


def run(turns: int) -> None:
    speed(turns)
    many(turns, "cpu")
    many(turns, "meta")
    memory()
    shards()
