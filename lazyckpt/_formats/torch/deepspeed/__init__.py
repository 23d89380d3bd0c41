"""DeepSpeed's ZeRO: the float32 weights are flat partitions in the ranks' optimizer files.

The model file has their names and shapes, and all that is not trained.
"""

import re
from typing import Any

from lazyckpt._base.errors import FormatError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.messages import listed
from lazyckpt._base.threads import run_parallel
from lazyckpt._base.warnings import warn
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.probe import Probe
from lazyckpt._formats.text import decode_text
from lazyckpt._formats.torch import ranks
from lazyckpt._formats.torch.deepspeed import partitions
from lazyckpt._formats.torch.deepspeed.states import ModelState, OptimizerState
from lazyckpt._index.dtypes import FLOAT32
from lazyckpt._index.encodings.cast import as_type
from lazyckpt._index.records import Index, Record
from lazyckpt._index.view import View
from lazyckpt._storage.location import Listing, Location

_RANK_FILE = re.compile(r"(?:bf16_)?zero_pp_rank_(\d{1,9})_mp_rank_(\d{1,9})_(optim|model)_states\.pt")
_WHOLE_MODEL_FILE = "mp_rank_00_model_states.pt"  # of stages 1 and 2
_EXPERT_FILE = re.compile(r"(expp_rank|(layer_\d+_)?expert)_\d+_mp_rank_\d+_(optim|model)_states\.pt")
_LONGEST_TAG = 1024


def matches(probe: Probe) -> bool:
    """Never: only a folder has this format, and one rank's file is a `torch-zip`."""
    return False


def matches_folder(folder: Location, listing: Listing | None) -> bool:
    return listing is not None and _step(listing) is not None


def _step(listing: Listing) -> Listing | None:
    """The files of the step: this folder's own, or those of the folder that `latest` names."""
    if any(map(_RANK_FILE.fullmatch, listing)):
        return listing
    try:
        tag = decode_text(listing["latest"].read_start(_LONGEST_TAG), "replace").strip().rstrip("/")
    except (KeyError, IsADirectoryError, FileNotFoundError):
        return None
    if tag not in listing:
        if others := [name for name in listing if re.fullmatch(r"global_step\d+", name)]:
            problem = f"names {tag!r:.100}, which is not here" if tag else "is empty"
            raise FormatError(f"latest {problem}; open one of {listed(others)}")
        return None
    try:
        step = listing[tag].listing() or {}
    except (NotADirectoryError, FileNotFoundError):
        return None
    return step if any(map(_RANK_FILE.fullmatch, step)) else None


def read_folder(folder: Location, listing: Listing, limits: Limits) -> Index:
    step = _step(listing) or {}
    optimizer_files, model_files = _by_rank(step, "optim"), _by_rank(step, "model")
    if not optimizer_files:
        raise FormatError("the *_optim_states.pt files of all the ranks are missing, and they hold the weights")
    optimizers = run_parallel(
        lambda file: OptimizerState(file, limits), list(optimizer_files.values()), CONCURRENT_FILES
    )
    ranks.check_agree([(each.file, each.facts) for each in optimizers])
    stage, world_size = optimizers[0].stage, optimizers[0].world_size
    ranks.check_present(range(world_size), optimizer_files, "*_optim_states.pt file")
    if len(optimizers) > world_size:
        extra = optimizers[world_size].file.name
        raise FormatError(f"the run had {world_size} partitions, so {extra} is of a different run, or is a replica")

    if stage == 3:
        models = _partitioned_models(model_files, world_size, limits)
    elif _WHOLE_MODEL_FILE in step:
        models = [ModelState(step[_WHOLE_MODEL_FILE], limits)]
    else:
        raise FormatError(f"{_WHOLE_MODEL_FILE} is missing, and it has the parameters' names and shapes")
    with ranks.expecting("a ZeRO checkpoint as DeepSpeed writes it"):
        records = _weights(models, optimizers)
    metadata: dict[str, Any] = {"zero_stage": stage, "world_size": world_size, **models[0].metadata}
    remarks = _add_the_rest(records, models[0], stage)
    files = [each.file for each in models] + [each.file for each in optimizers]
    return ranks.index_of("deepspeed-zero", records, files, metadata=metadata, remarks=remarks)


def _by_rank(step: Listing, kind: str) -> dict[int, Location]:
    files: dict[int, Location] = {}
    for name, location in step.items():
        if _EXPERT_FILE.fullmatch(name):
            raise FormatError(f"{name} shows that the run used expert parallelism, whose files are not joined")
        if not (found := _RANK_FILE.fullmatch(name)) or found[3] != kind:
            continue
        if int(found[2]):
            raise FormatError(
                f"{name} shows that the run used tensor or pipeline parallelism, whose files are not joined"
            )
        if (rank := int(found[1])) in files:
            raise ranks.of_different_runs(files[rank].basename, name, f"both are of rank {rank}")
        files[rank] = location
    return dict(sorted(files.items()))


def _partitioned_models(files: dict[int, Location], world_size: int, limits: Limits) -> list[ModelState]:
    """Rank 0's model file. The others add nothing but their shares of the frozen parameters."""
    ranks.check_present([0], files, "*_model_states.pt file")
    models = [ModelState(files[0], limits)]
    if models[0].frozen_shapes:
        ranks.check_present(range(world_size), files, "*_model_states.pt file")
        models += run_parallel(lambda rank: ModelState(files[rank], limits), range(1, world_size), CONCURRENT_FILES)
        ranks.check_agree([(each.file, each.facts) for each in models])
    return models


def _weights(models: list[ModelState], optimizers: list[OptimizerState]) -> dict[str, Record]:
    """The weights that `zero_to_fp32.py` gives, in its order."""
    model, is_stage_3 = models[0], optimizers[0].stage == 3
    records = {name: as_type(each, FLOAT32) if each.dtype.is_float else each for name, each in model.buffers.items()}
    for name, shape in model.frozen_shapes.items():
        with blame(None, name):
            fragments = [each.frozen_fragments[name] for each in models]
            records[name] = partitions.from_fragments(fragments, shape) if is_stage_3 else fragments[0]
    groups = [each.groups for each in optimizers]
    try:
        if is_stage_3:
            records |= partitions.cut_by_parameter(groups, model.shapes)
        else:
            records |= partitions.cut_by_group(groups, model.shapes, optimizers[0].paddings)
    except partitions.Misfit as misfit:
        raise ranks.of_different_runs(model.file.name, "the optimizer's files", str(misfit)) from None
    for name, original in model.ties.items():
        if original in records:
            records[name] = records[original]
    return records


def _add_the_rest(records: dict[str, Record], model: ModelState, stage: int) -> tuple[str, ...]:
    """Add what only the module's own state has, such as the frozen parameters of stage 1. Gives any remark.

    In stage 3 that state has an empty tensor in the place of each parameter.
    """
    place = {name: View.whole(record, name).identity() for name, record in model.module.items()}
    known = {place[name]: record for name, record in records.items() if name in place}
    lost = []
    for name, record in model.module.items():
        if name in records:
            continue
        if stage < 3 or record.shape != (0,):
            records[name] = known.get(place[name], record)  # old versions do not list ties
        elif name not in model.ties:
            lost.append(name)
    if not lost:
        return ()
    remark = f"{model.file.source.name}: DeepSpeed saved no values for {listed(lost)}, which are left out"
    warn(remark)
    return (remark,)
