"""Giving diffusers' names to the weights of a single file in its original layout, with diffusers' own converters."""

from typing import Any

from diffusers.loaders import single_file_utils
from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

from lazyckpt._checkpoint.checkpoint import Checkpoint
from lazyckpt._integrations.diffusers.weights import as_lazy
from lazyckpt._model.config import Config
from lazyckpt._modules.load_into import MismatchError
from lazyckpt._modules.state import as_unread


def without_trainer_state(weights: Checkpoint) -> Checkpoint:
    """A `.ckpt` file has the weights under `state_dict`."""
    return weights.under("state_dict") if any(name.startswith("state_dict.") for name in weights) else weights


def converted(cls: type, weights: Checkpoint, config: Config) -> dict[str, Any]:
    """The state dict for a model of diffusers. Empty if diffusers has no converter for its class."""
    names = [base.__name__ for base in cls.__mro__ if base.__name__ in SINGLE_FILE_LOADABLE_CLASSES]
    if not names:
        return {}
    loadable: Any = SINGLE_FILE_LOADABLE_CLASSES[names[0]]
    try:
        state = loadable["checkpoint_mapping_fn"](checkpoint=as_unread(weights), config=config)
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise MismatchError(
            f"its names, such as {next(iter(weights))!r}, are not those of {cls.__name__}, and diffusers could not "
            f"convert them from the original layout: {error!r}"
        ) from error
    return {name: tensor for name, tensor in state.items() if tensor is not None}


def text_encoder_in(weights: Checkpoint, component: str, cls: Any, config_folder: str) -> dict[str, Any] | None:
    """The lazy tensors for a model of transformers. `None` if the file has none for its class."""
    if any(name.startswith(f"{component}.") for name in weights):
        return dict(weights.under(component))
    state = as_unread(weights)
    if single_file_utils.is_clip_model_in_single_file(cls, state):
        model = single_file_utils.create_diffusers_clip_model_from_ldm(cls, state, config=config_folder)
    elif cls.config_class.model_type == "t5" and single_file_utils.is_t5_in_single_file(state):
        model = single_file_utils.create_diffusers_t5_model_from_checkpoint(cls, state, config=config_folder)
    else:
        return None
    return as_lazy({name: tensor for name, tensor in model.state_dict().items() if not tensor.is_meta})
