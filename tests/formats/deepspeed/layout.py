"""Stage 3's files for any tensors, without DeepSpeed, for when only their sizes matter."""

import torch


def save_stage_3(folder, tensors, ranks, moments=True):
    (step := folder / "global_step1").mkdir(parents=True)
    model = {
        "module": {name: torch.empty(0) for name in tensors},
        "buffer_names": [],
        "param_shapes": [{name: tensor.shape for name, tensor in tensors.items()}],
        "shared_params": {},
    }
    for rank in range(ranks):
        shares = []
        for tensor in tensors.values():
            size = -(-tensor.numel() // ranks)
            share = tensor.flatten()[rank * size : (rank + 1) * size]
            shares.append(torch.nn.functional.pad(share, (0, size - len(share))))
        flat = torch.cat(shares).float()
        adam = {"step": 1, **({"exp_avg": flat + 1, "exp_avg_sq": flat + 2} if moments else {})}
        inner = {"state": {0: adam}, "param_groups": [{"lr": 0.1}]}
        state = {"zero_stage": 3, "partition_count": ranks, "optimizer_state_dict": inner, "fp32_flat_groups": [flat]}
        torch.save({"optimizer_state_dict": state}, step / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        torch.save(model, step / f"zero_pp_rank_{rank}_mp_rank_00_model_states.pt")
    (folder / "latest").write_text(step.name)
    return folder
