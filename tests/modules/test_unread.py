"""The tensors that transformers is given: whatever is done to them, they have torch's values."""

import pytest
import torch

import lazyckpt
from lazyckpt._modules.unread import Unread

LAZY = {
    "fuse": lambda a, b: torch.cat([torch.stack([a, b]), torch.stack([b, a])], dim=1),
    "rope": lambda a, b: a.view(2, 2, 2, 6).transpose(1, 2).reshape(8, 6),
    "chunk": lambda a, b: torch.chunk(a, 4, dim=-1)[2].contiguous(),
    "split": lambda a, b: torch.split(a, [3, 5])[1].t(),
    "unbind": lambda a, b: torch.stack(a.unbind(1)[::-1], dim=-1),
    "axes": lambda a, b: a[None, 1::2, -1].permute(1, 0).squeeze(-1).unsqueeze(0).flatten(),
    "two casts": lambda a, b: torch.cat([a.bfloat16().float(), b.float()]).half(),
}


def written_through_a_view(a, b):
    earlier, copy = a.t(), a.clone()
    a[2].zero_()
    return torch.cat([earlier, copy.t()])


def given_new_data(a, b):
    a.data = b * 2
    return a


READING = {
    "arithmetic": lambda a, b: a.t() @ b,
    "mixed types": lambda a, b: torch.cat([a.half(), b]),
    "with a real tensor": lambda a, b: torch.cat([a, torch.ones(1, 6)]),
    "bits": lambda a, b: a.view(torch.int16),
    "list": lambda a, b: torch.tensor(a.tolist()),
    "write": written_through_a_view,
    "data": given_new_data,
}


@pytest.mark.parametrize("name", [*LAZY, *READING])
def test_an_operation_gives_torchs_values(name, saved):
    operation = (LAZY | READING)[name]
    tensors = {"a": torch.randn(8, 6), "b": torch.randn(8, 6)}
    with lazyckpt.open(saved(tensors)) as checkpoint:
        result = operation(*map(Unread, checkpoint.values()))
        if name in LAZY:
            assert not result.is_read
            result = result.lazy.torch(dtype=result.dtype)
        elif isinstance(result, Unread):
            result = result.read()
    torch.testing.assert_close(result, operation(*tensors.values()), rtol=0, atol=0)
