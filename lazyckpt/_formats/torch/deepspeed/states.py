"""The contents of DeepSpeed's optimizer files and model files."""

from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._engine.fill import fetch
from lazyckpt._formats.containers.pickle.standard import only
from lazyckpt._formats.torch import ranks
from lazyckpt._index.records import Record, Shape, checked_shape
from lazyckpt._storage.location import Location
from lazyckpt._tree.names import name_leaves
from lazyckpt._tree.values import Opaque


class OptimizerState:
    """One rank's `*_optim_states.pt`."""

    def __init__(self, location: Location, limits: Limits) -> None:
        self.file = ranks.load(location, limits)
        with blame(location.name), ranks.expecting("the state of a ZeRO optimizer as DeepSpeed writes it"):
            state = self.file.tree["optimizer_state_dict"]
            stage = state.get("zero_stage", 1)  # the bfloat16 optimizer states none, and partitions as stage 1 does
            self.stage: int = stage.args[0] if type(stage) is Opaque else stage  # an enum
            counts = state["partition_count"]
            self.world_size, *others = set(checked_shape(counts if type(counts) is list else [counts], what="count"))
            if others:
                raise FormatError("its groups are split over different ranks, as experts are, and are not joined")
            if type(self.stage) is not int or self.stage not in (1, 2, 3) or not self.world_size:
                raise ValueError
            #: This rank's part of each group of parameters.
            self.groups: list[Record] = list(
                state["fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"]
            )
            only(Record, *self.groups)
            if any(len(group.shape) != 1 for group in self.groups):
                raise ValueError
            #: For each group, the unused elements after each of its parameters.
            self.paddings: list[Shape] | None = None
            if paddings := state.get("param_alignment_paddings"):
                only(int, *(count for group in paddings for count in group))
                self.paddings = list(map(tuple, paddings))
            #: The facts that all the ranks of one step agree on.
            self.facts = {
                "the stage": self.stage,
                "the number of ranks": self.world_size,
                "the list of the groups' types": [group.dtype.name for group in self.groups],
                "DeepSpeed's version": _scalar(self.file.tree.get("ds_version")),
                **_progress(state.get("optimizer_state_dict") or state.get("base_optimizer_state")),
            }
            if self.stage == 3:
                self.facts["the list of the groups' sizes"] = [group.shape[0] for group in self.groups]


def _progress(state: Any) -> dict[str, Any]:
    """How far the inner optimizer has come. Users may have removed its state to save space."""
    if not isinstance(state, dict):
        return {}
    groups = state.get("param_groups", [])
    facts = {"the list of learning rates": [_scalar(group.get("lr")) for group in groups]}
    steps = [each["step"] for each in (*state.get("state", {}).values(), *groups) if "step" in each]
    if steps and isinstance(step := steps[0], Record) and step.shape in ((), (1,)):
        return {"the step": fetch([(step, step.box)], "step")[0].item(), **facts}
    return {"the step": _scalar(steps[0]), **facts} if steps else facts


def _scalar(value: Any) -> Any:
    return value if isinstance(value, int | float | str) else None


class ModelState:
    """A `*_model_states.pt`. Stage 3 has one for each rank."""

    def __init__(self, location: Location, limits: Limits) -> None:
        self.file = ranks.load(location, limits)
        with blame(location.name), ranks.expecting("the state of a ZeRO model as DeepSpeed writes it"):
            state = self.file.tree
            layers = state.get("ds_autoep_layers") or state.get("autoep_layers") or ()
            if any(type(each) is dict and each.get("checkpoint_format") == "zero3_partitioned" for each in layers):
                raise FormatError("it has AutoEP's expert partitions, which are not joined; use ds_to_universal.py")
            if state["module"] is None:
                raise FormatError("the run used pipeline parallelism, whose files are not joined")
            self.module: dict[str, Record] = name_leaves(state["module"], limits, self.file.pickle_size)
            buffer_names = set(state["buffer_names"])
            self.buffers = {name: record for name, record in self.module.items() if name in buffer_names}
            #: Of the trained parameters, group by group.
            self.shapes = list(map(_shapes, state["param_shapes"]))
            self.frozen_shapes = _shapes(state.get("frozen_param_shapes") or {})
            self.frozen_fragments = {name: state["frozen_param_fragments"][name] for name in self.frozen_shapes}
            only(Record, *self.frozen_fragments.values())
            #: For each further name of a parameter, its first.
            self.ties: dict[str, str] = dict(state.get("shared_params") or {})
            only(str, *self.ties, *self.ties.values())
            self.metadata = {key: state[key] for key in ("global_steps", "ds_version") if _scalar(state.get(key))}
            self.facts = {"the step": _scalar(state.get("global_steps")), "what is frozen": self.frozen_shapes}


def is_share(tree: Any) -> bool:
    """Whether a saved object is a rank's optimizer state, or a model's state in stage 3, which has no parameters."""
    match tree:
        case {"optimizer_state_dict": {"partition_count": _}}:
            return True
        case {"param_shapes": list(), "ds_config": {"zero_optimization": {"stage": 3}}}:
            return True
    return False


def _shapes(saved: Any) -> dict[str, Shape]:
    only(str, *saved)
    return {name: checked_shape(shape, 4) for name, shape in saved.items()}
