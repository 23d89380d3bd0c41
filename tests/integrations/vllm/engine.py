"""What a rank of vLLM does to load a model. The makers' wheel can do that much on a CPU, but it cannot serve."""

import gc
import hashlib
import json
import os
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest import mock

import torch

#: Without the second and third, vLLM tries to reach other hosts.
SETTINGS = {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
}
LAYOUTS = {
    "alone": {},
    "tensor": {"tensor_parallel_size": 2},
    "pipeline": {"pipeline_parallel_size": 2},
    "expert": {"tensor_parallel_size": 2, "enable_expert_parallel": True},
}
_world = {}


def join(rank, size, folder):
    """Call it before vLLM is imported."""
    os.environ.update(SETTINGS, VLLM_CACHE_ROOT=str(Path(folder, "cache")))
    _world.update(rank=rank, world_size=size, local_rank=rank, distributed_init_method=f"file://{folder}/store")
    from vllm.platforms import current_platform

    # The first asks for the kernels that serving needs, and the second for a GPU.
    mock.patch.object(type(current_platform), "check_and_update_config").start()
    mock.patch("torch.accelerator.empty_cache").start()


@cache
def _import_model(architecture):
    """Or else vLLM would start a process to look at the class."""
    from vllm.model_executor.models.registry import ModelRegistry

    ModelRegistry.register_model(architecture, ModelRegistry.models[architecture].load_model_cls())


@contextmanager
def configured(model, load_format, extra, layout, **arguments):
    """Gives vLLM's config, with the ranks arranged as it says."""
    from vllm import distributed
    from vllm.config import set_current_vllm_config
    from vllm.engine.arg_utils import EngineArgs
    from vllm.utils.torch_utils import set_default_torch_dtype

    _import_model(json.loads(Path(model, "config.json").read_text())["architectures"][0])
    arguments = {"dtype": "bfloat16", "max_model_len": 32, "use_tqdm_on_load": False, **LAYOUTS[layout], **arguments}
    config = EngineArgs(
        str(model),
        load_format=load_format,
        model_loader_extra_config=extra or {},
        skip_tokenizer_init=True,
        enforce_eager=True,
        distributed_executor_backend="mp" if LAYOUTS[layout] else None,
        **arguments,
    ).create_engine_config()
    parallel = config.parallel_config
    with set_current_vllm_config(config), set_default_torch_dtype(config.model_config.dtype):
        if not torch.distributed.is_initialized():
            distributed.init_distributed_environment(**_world, backend="gloo")
        distributed.destroy_model_parallel()
        distributed.ensure_model_parallel_initialized(parallel.tensor_parallel_size, parallel.pipeline_parallel_size)
        gc.freeze()  # vLLM collects twice in each load, which is slow with so many modules
        yield config


def digests(model):
    found = {}
    for name, tensor in model.state_dict().items():
        assert type(tensor) is torch.Tensor, name
        data = tensor.contiguous().reshape(-1).view(torch.uint8).numpy()
        found[name] = (str(tensor.dtype), tuple(tensor.shape), hashlib.sha256(data).hexdigest())
    return found


def loaded(model, load_format="auto", extra=None, layout="tensor", **arguments):
    """The digests of the weights as they are loaded, before they are made ready for kernels."""
    from vllm.model_executor.model_loader import get_model_loader

    with configured(model, load_format, extra, layout, **arguments) as config:
        loader = get_model_loader(config.load_config)
        # A layer with FP8 blocks is built only if it has a kernel, which is never called here.
        with (
            mock.patch("torch.cpu._is_amx_tile_supported", return_value=True),
            mock.patch("vllm._cpu_ops._supports_cpu_fp8_w8a16", True),
        ):
            built = loader.create_model(config, config.model_config)
        for parameter in built.parameters():  # or else it might hold an earlier model's values
            parameter.data.untyped_storage().fill_(0x3C)
        loader.load_weights(built, config.model_config)
        return digests(built)


def served(model, load_format="auto", extra=None, layout="tensor", reloads=(), **arguments):
    """The digests of the model that vLLM would serve, after reloading from each path. `None` is for the first one."""
    from vllm.model_executor.model_loader import get_model
    from vllm.model_executor.model_loader.reload.inplace import reload_weights

    unpacked = mock.patch(  # the wheel lacks this kernel
        "vllm.model_executor.layers.fused_moe.experts.cpu_moe.cpu_prepack_moe_weight", lambda weight, _: weight.clone()
    )
    with configured(model, load_format, extra, layout, **arguments) as config, unpacked:
        built = get_model(vllm_config=config)
        for path in reloads:
            for parameter in built.parameters():
                parameter.data.untyped_storage().fill_(0)
            reload_weights(config, built, None, path and str(path), is_checkpoint_format=True)
        return digests(built)


def drafted(model, load_format, extra, **arguments):
    """The digests of the draft model, which vLLM loads with the settings of its target."""
    from vllm.model_executor.model_loader import get_model

    with configured(model, load_format, extra, "tensor", **arguments) as config:
        return digests(get_model(vllm_config=config, model_config=config.speculative_config.draft_model_config))
