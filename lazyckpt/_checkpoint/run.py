"""A run: a folder of checkpoints that were saved at different steps, such as a Trainer's output."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass

from lazyckpt._base.errors import CheckpointError, blame
from lazyckpt._base.limits import Limits
from lazyckpt._base.messages import listed
from lazyckpt._base.threads import run_parallel
from lazyckpt._checkpoint.checkpoint import Checkpoint, table_of
from lazyckpt._checkpoint.open import open_target
from lazyckpt._formats import folders
from lazyckpt._formats.detection import CONCURRENT_FILES
from lazyckpt._formats.filenames import WeightsName
from lazyckpt._formats.numbered import ShardSet
from lazyckpt._formats.registry import FORMATS
from lazyckpt._formats.torch import slices
from lazyckpt._storage.location import Location
from lazyckpt._storage.resolve import resolve
from lazyckpt._storage.state import OpenState
from lazyckpt._tree.names import DIGITS, natural_key

#: The ways in which a name gives its step, the surest first.
_STEP = (
    re.compile(r"(?<![a-z])(?:steps?|iter(?:ation)?|updates?)[-_=]?([0-9]{1,18})", re.IGNORECASE),
    re.compile(r"(?:^|checkpoint[-_]?|ckpt[-_]?)([0-9]{1,18})(?:$|/|\.[a-z])", re.IGNORECASE),
)
_EPOCH = re.compile(r"epoch[-_=]?([0-9]{1,18})", re.IGNORECASE)
_SAVED_STEP = ("global_step", "step", "iteration", "iter_num")

#: The checkpoints of a run, by their paths within its folder.
Members = dict[str, Location | ShardSet]


@dataclass(frozen=True)
class RunEntry:
    """A checkpoint of a run. One that does not open has an `error`, and no figures."""

    name: str
    step: int | None
    format: str | None = None
    tensors: int | None = None
    #: The bytes that its tensors take in its files.
    nbytes: int | None = None
    error: str | None = None


def open_run(source: str, open_state: OpenState, limits: Limits) -> tuple[Checkpoint | None, list[RunEntry]]:
    """The checkpoint that a source opens as, and the run that it holds. It has at least one of them."""
    target = resolve(source, open_state)
    try:
        checkpoint = open_target(target, limits)
    except (folders.NoCheckpoint, folders.SeveralCheckpoints):
        if not (isinstance(target, Location) and target.is_dir() and (members := _members(target, limits))):
            raise
        return None, _entries(members, limits)
    return checkpoint, _entries(_steps_beside(checkpoint), limits)


def _members(folder: Location, limits: Limits) -> Members:
    """The checkpoints among a folder's files, and those in its sub-folders."""
    with blame(folder.name):
        return {**folders.checkpoints(folder.listing() or {}, limits, None), **_sub_folders(folder, only_steps=False)}


def _steps_beside(checkpoint: Checkpoint) -> Members:
    """The sub-folders of earlier steps, where the folder that was opened has a run's final model at its top."""
    origin = table_of(checkpoint).files.origin
    if origin.location is None or not origin.is_folder or not (listing := origin.location.listing()):
        return {}
    is_own_structure = checkpoint.format != "pipeline" and FORMATS[checkpoint.format or ""].is_folder
    if is_own_structure or all(_step_in(name) is None for name in listing):
        return {}
    return _sub_folders(origin.location, only_steps=True)


def _sub_folders(folder: Location, only_steps: bool) -> Members:
    def paths_in(name: str) -> list[str]:
        with suppress(OSError, CheckpointError):
            child = folder.child(name)
            if folders.holds_model(child, child.scan()):
                return [name]
            if DIGITS.search(name) and (within := folders.models_within(child)):
                return [f"{name}/{path}" for path in within]
        return [] if _step_in(name) is None else [name]  # a step without its weights is shown, and not passed over

    names = [name for name, is_folder in folder.scan().items() if is_folder and not name.startswith(".")]
    names = [name for name in names if not only_steps or _step_in(name) is not None]
    return {path: folder.child(path) for paths in run_parallel(paths_in, names, CONCURRENT_FILES) for path in paths}


def _entries(members: Members, limits: Limits) -> list[RunEntry]:
    """Read each one's index. The result is in the order of their numbers."""

    def entry(name: str) -> RunEntry:
        step = _step_in(name)
        try:
            checkpoint = open_target(members[name], limits)
            nbytes = sum(tensor.stored_nbytes for tensor in checkpoint.values())
        except (CheckpointError, OSError, ModuleNotFoundError) as error:
            return RunEntry(name, step, error=str(error))
        step = _saved_step(checkpoint) if step is None else step
        return RunEntry(name, step, checkpoint.format, len(checkpoint), nbytes)

    entries = run_parallel(entry, list(members), CONCURRENT_FILES)
    return sorted(entries, key=lambda each: (each.step is None, each.step or 0, natural_key(each.name)))


def latest(folder: Location, count: int, limits: Limits) -> list[Location | ShardSet]:
    """The `count` checkpoints of a run whose names have the highest numbers, the earliest first."""
    if not folder.is_dir():
        folder.open()  # which raises if nothing is there
        raise ValueError(f"{folder.name} is a file, and not a folder of checkpoints")
    members = _members(folder, limits)
    names = [name for name in members if DIGITS.search(name) and not WeightsName.parse(name).is_standard]
    with blame(folder.name):
        slices.refuse_ranks(names)
    if len(names) < count:
        found = f": {listed(sorted(names, key=natural_key))}" if names else ""
        raise ValueError(f"{folder.name} has {len(names)} numbered checkpoints, and not {count}{found}")
    return [members[name] for name in _in_order(names, folder)[-count:]]


def _in_order(names: list[str], folder: Location) -> list[str]:
    """Sort the names of one series. Where they leave the order in doubt, that is an error."""
    examples = {DIGITS.sub("0", name): name for name in sorted(names, key=natural_key)}
    if len(examples) == 1:
        for pattern in (*_STEP, _EPOCH):
            numbers = {int(match[1]): name for name in names if (match := pattern.search(name))}
            if len(numbers) == len(names):
                return [numbers[number] for number in sorted(numbers)]
        varying = sum(len(set(column)) > 1 for column in zip(*map(natural_key, names)))
        if varying <= 1 and _step_in(names[0]) is None:  # else they are parts of one step
            return sorted(names, key=natural_key)
    shown = listed(list(examples.values()) if len(examples) > 1 else sorted(names), 4)
    raise ValueError(f"the names in {folder.name}, such as {shown}, do not tell which are the last; name each one")


def _step_in(name: str) -> int | None:
    return next((int(match[1]) for pattern in _STEP if (match := pattern.search(name))), None)


def _saved_step(checkpoint: Checkpoint) -> int | None:
    tree = table_of(checkpoint).index.tree
    values = (tree.get(key) for key in _SAVED_STEP) if isinstance(tree, Mapping) else ()
    return next((value for value in values if type(value) is int and 0 <= value < 2**63), None)
