"""vLLM's load format `lazyckpt`."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes, whatever the load format."""
    from vllm.model_executor.model_loader import register_model_loader

    from lazyckpt._integrations.vllm.loader import LazyckptModelLoader

    register_model_loader("lazyckpt")(LazyckptModelLoader)
