"""Makes `checkpoints.tar.xz` with DeepSpeed on the CPU: `python tests/formats/deepspeed/make.py`.

Each case is a folder as `save_checkpoint` left it, without the scripts. `CASE.safetensors` beside it has what
`zero_to_fp32.py` gives, and the frozen parameters that it omits for stage 1.
"""

import os
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

RANKS = 3
BF16 = {"bf16": {"enabled": True}}
CASES = {
    "stage1": ({"stage": 1}, BF16),
    "stage2": ({"stage": 2}, {}),
    "stage3": ({"stage": 3, "sub_group_size": 20}, BF16),
    "bf16-optimizer": ({"stage": 1}, {**BF16, "data_types": {"grad_accum_dtype": "fp32"}}),
    "llama": ({"stage": 3}, BF16),
}


class Model(torch.nn.Module):
    """Odd sizes, a parameter smaller than the number of ranks, a tie, a frozen parameter and two kinds of buffer."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(1))
        self.register_buffer("offset", torch.randn(5))
        self.register_buffer("counts", torch.arange(6).reshape(2, 3))
        self.embed, self.head = torch.nn.Embedding(13, 5), torch.nn.Linear(5, 13, bias=False)
        self.up, self.down, self.frozen = torch.nn.Linear(5, 7), torch.nn.Linear(7, 5), torch.nn.Linear(5, 5)
        self.frozen.weight.requires_grad = False
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        hidden = self.frozen(self.down(self.up(self.embed(tokens))))
        return [self.head(hidden * self.gain + self.offset.to(hidden.dtype))]


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=13, tie_word_embeddings=True, **sizes))


def train(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(RANKS), DS_ACCELERATOR="cpu")
    import deepspeed
    from deepspeed.comm import torch as collectives
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    collectives.build_shm_op = lambda: None  # gloo will do, and needs no compiler
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=RANKS)
    for case, (zero, more) in CASES.items():
        torch.manual_seed(0)
        model = llama() if case == "llama" else Model()
        trained = [each for each in model.parameters() if each.requires_grad]
        optimizer = torch.optim.AdamW([{"params": [each for each in trained if each.ndim == n]} for n in (2, 1)], 0.03)
        zero = {**zero, "reduce_bucket_size": 5000, "allgather_bucket_size": 5000}
        config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, **more}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
        torch.manual_seed(rank)
        for step in (1, 2):
            engine.backward(engine(torch.randint(13, (2, 4)))[0].float().square().mean())
            engine.step()
            if step == 2 or case == "stage3":
                engine.save_checkpoint(folder / case)
        if rank == 0:
            if case == "bf16-optimizer":  # which the script refuses; these are the weights rounded to bfloat16
                expected = model.state_dict()
            else:
                expected = get_fp32_state_dict_from_zero_checkpoint(folder / case)
            if case == "stage1":
                expected["frozen.weight"] = model.frozen.weight
            if case == "llama":
                model.config.save_pretrained(folder / case)
            save_file({name: each.detach().clone() for name, each in expected.items()}, folder / f"{case}.safetensors")
        torch.distributed.barrier()


def main():
    os.environ.update(GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo", OMP_NUM_THREADS="1")
    with (
        tempfile.TemporaryDirectory() as name,
        tarfile.open(Path(__file__).parent / "checkpoints.tar.xz", "w:xz") as tar,
    ):
        folder = Path(name)
        torch.multiprocessing.spawn(train, (folder,), RANKS)
        for path in sorted(folder.rglob("*")):
            if path.is_file() and path.suffix != ".py" and path.name != "store":
                member = tarfile.TarInfo(path.relative_to(folder).as_posix())
                member.size = path.stat().st_size
                with path.open("rb") as file:
                    tar.addfile(member, file)


if __name__ == "__main__":
    main()
