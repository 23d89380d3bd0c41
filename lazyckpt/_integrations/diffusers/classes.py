"""Finding the classes that a pipeline's index and a model's config name, and importing only what is trusted."""

import importlib
import os
from typing import Any

import diffusers
from diffusers import pipelines
from diffusers.pipelines.pipeline_loading_utils import get_class_obj_and_candidates
from diffusers.utils import get_class_from_dynamic_module

from lazyckpt._base.errors import CheckpointError
from lazyckpt._integrations.source import ModelSource
from lazyckpt._model.config import Config

_LIBRARIES = ("diffusers", "transformers")


def libraries_of(cls: type) -> set[str]:
    return {each.__module__.partition(".")[0] for each in cls.__mro__}


def is_pipeline(cls: type) -> bool:
    return issubclass(cls, diffusers.DiffusionPipeline) or cls.__name__.startswith("AutoPipeline")


def check_loadable(cls: Any) -> None:
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        raise TypeError(f"expected a class of diffusers, such as DiffusionPipeline, and then the source; not {cls!r}")
    libraries = libraries_of(cls)
    if "transformers" in libraries and not issubclass(cls, diffusers.ConfigMixin):
        raise TypeError(f"{cls.__name__} is a class of transformers; use lazyckpt.transformers.from_pretrained")
    if "diffusers" not in libraries:
        raise TypeError(f"{cls.__name__} is not a class of diffusers; lazyckpt.open(source).load_into(model) fills any")
    if not issubclass(cls, diffusers.ConfigMixin) or cls.__module__.startswith("diffusers.modular_pipelines"):
        raise TypeError(f"{cls.__name__} loads in a way of its own; load each of its models, and pass those to it")


def _exported(name: Any, base: type) -> Any:
    cls = getattr(diffusers, name, None) if isinstance(name, str) else None
    if not isinstance(cls, type) or not issubclass(cls, base):
        raise CheckpointError(f"diffusers {diffusers.__version__} has no {base.__name__} called {name!r}")
    return cls


def model_class(cls: Any, config: Config) -> Any:
    """The class that `AutoModel` stands for, or else `cls`."""
    if cls is not diffusers.AutoModel:
        return cls
    if "_class_name" not in config and "model_type" in config:
        raise CheckpointError("this is a model of transformers; use lazyckpt.transformers.from_pretrained")
    if "auto_map" in config:
        raise CheckpointError("this model comes with its own code; import its class, and pass that for AutoModel")
    return _exported(config.get("_class_name"), diffusers.ModelMixin)


def pipeline_class(cls: Any, index: Config, is_trusted: bool) -> Any:
    """The class that says which components are needed, and converts LoRAs. `None` if it is in the source's own code."""
    if cls is not diffusers.DiffusionPipeline and issubclass(cls, diffusers.DiffusionPipeline):
        return cls
    if not isinstance(name := index.get("_class_name"), list):
        return _exported(name, diffusers.DiffusionPipeline)
    if not is_trusted:
        raise CheckpointError(
            f"the pipeline's class is {name}, in its own code; to run that, pass trust_remote_code=True"
        )
    return None


def component_class(library: str, name: str, source: ModelSource, is_trusted: bool) -> Any:
    """`library` may also be the folder of one of diffusers' pipelines, or a Python file beside the component."""
    is_own = library.isidentifier() and not library.startswith("_") and hasattr(pipelines, library)
    if is_own or library in _LIBRARIES:
        try:
            cls = get_class_obj_and_candidates(library, name, {}, pipelines, is_own)[0]
        except (AttributeError, ValueError):
            cls = None
    elif not is_trusted:
        raise CheckpointError(
            f"its class is {library}.{name}, which is not in diffusers or transformers; to import it, pass "
            "trust_remote_code=True, or else load this component yourself and pass it"
        )
    elif (folder := source.local_copy(None, with_code=True)) and os.path.isfile(os.path.join(folder, f"{library}.py")):
        cls = get_class_from_dynamic_module(folder, f"{library}.py", class_name=name, trust_remote_code=True)
    else:
        cls = getattr(importlib.import_module(library), name, None)
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained") or libraries_of(cls).isdisjoint(_LIBRARIES):
        raise CheckpointError(f"{library} has no class {name} that lazyckpt can load; load this component, and pass it")
    return cls
