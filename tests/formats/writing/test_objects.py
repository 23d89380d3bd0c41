"""Training checkpoints: dropping a subtree, keeping objects, and writing config classes as plain data."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import pathlib
import pickle

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf

import lazyckpt
from lazyckpt._cli.main import main


class Mode(enum.Enum):
    FAST = "fast"


@dataclasses.dataclass
class Schedule:
    steps: int

    @dataclasses.dataclass(slots=True)
    class Inner:
        rate: float


class Config:
    """Its `__init__` must not be called by loading."""

    def __init__(self, width):
        self.width = width

    def __eq__(self, other):
        return type(other) is Config and vars(self) == vars(other)


class Table(dict):
    pass


class Row(list):
    pass


Point = collections.namedtuple("Point", "x y")


class Wrapper(torch.Tensor):
    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return Wrapper(args[0].codes)


def converted(tmp_path, saved, protocol=2, **options):
    torch.save(saved, tmp_path / "in.ckpt", pickle_protocol=protocol)
    result = lazyckpt.convert(tmp_path / "in.ckpt", tmp_path / "out.ckpt", overwrite=True, **options)
    return torch.load(tmp_path / "out.ckpt", weights_only=not options.get("keep_objects")), result


VALUES = [
    *(Mode.FAST, Schedule(3), Config(4), Config, Table(a=Config(1)), Row([1, 2]), Table(), Point(1, 2), sorted),
    *(pathlib.Path("data/train"), pathlib.PureWindowsPath("c:/x"), argparse.Namespace(mode=Mode.FAST)),
    *(datetime.datetime(2024, 5, 6, tzinfo=datetime.UTC), datetime.date(2024, 5, 6), datetime.timedelta(3)),
    *(decimal.Decimal("1.5"), range(4), slice(1, 2), frozenset({1}), {frozenset({2})}, {Mode.FAST: 1}),
    *(collections.deque([1], 5), collections.defaultdict(list, a=[1]), np.float32(2), np.dtype("f2"), torch.bfloat16),
]


@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_objects_come_back_as_they_were(tmp_path, protocol):
    values = VALUES + ([Schedule.Inner(0.5)] if protocol > 1 else [])
    loaded, result = converted(tmp_path, {"w": torch.ones(2), "values": values}, protocol, keep_objects=True)
    assert [(type(value), value) for value in loaded["values"]] == [(type(value), value) for value in values]
    assert result.left_out == {} and result.warnings == []


def test_a_kept_time_stays_in_the_second_of_two_repeated_hours(tmp_path):
    times = [datetime.datetime(2024, 11, 3, 1, 30, fold=1, tzinfo=datetime.UTC), datetime.time(1, 30, fold=1)]
    loaded, _ = converted(tmp_path, {"w": torch.ones(2), "times": times}, 4, keep_objects=True)
    assert [(each, each.fold) for each in loaded["times"]] == [(each, 1) for each in times]


def test_kept_objects_keep_tensors_arrays_sharing_and_cycles(tmp_path):
    model, config = torch.nn.Sequential(torch.nn.Linear(2, 3), torch.nn.BatchNorm1d(3)).eval(), Config(np.arange(3))
    config.itself, config.labels = config, np.array(["cat", "dog"])
    wrapped = {"plain": Wrapper(torch.arange(3)), "parameter": torch.nn.Parameter(Wrapper(torch.arange(4)), False)}
    saved = {"model": model, "a": config, "b": config, "objects": np.array([None, 1]), **wrapped}
    loaded, _ = converted(tmp_path, saved, keep_objects=True)
    assert torch.equal(loaded["model"](torch.ones(2, 2)), model(torch.ones(2, 2)))
    assert loaded["a"] is loaded["b"] is loaded["a"].itself
    assert type(loaded["a"].width) is np.ndarray and loaded["a"].width.tolist() == [0, 1, 2]
    assert loaded["a"].labels.tolist() == ["cat", "dog"] and loaded["objects"].tolist() == [None, 1]
    for name, tensor in wrapped.items():
        assert type(loaded[name]) is Wrapper and torch.equal(loaded[name].codes, tensor.codes)


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return pathlib.Path.touch, (self.path,)


def test_keeping_runs_nothing_and_is_as_unsafe_as_the_source(tmp_path):
    torch.save({"w": torch.ones(1), "x": Touch(tmp_path / "ran")}, tmp_path / "in.pt")
    lazyckpt.save(lazyckpt.open(tmp_path / "in.pt").tree, tmp_path / "out.pt", keep_objects=True)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(pickle.UnpicklingError):
        torch.load(tmp_path / "out.pt", weights_only=True)
    torch.load(tmp_path / "out.pt", weights_only=False)
    assert (tmp_path / "ran").exists()


def set_width(config, width):
    config.width = width


class SetLater:
    def __reduce__(self):
        return Config, (0,), 5, None, None, set_width


def test_what_cannot_be_kept_is_refused(tmp_path):
    with pytest.raises(TypeError, match=r"'later' is .* cannot be written back"):
        converted(tmp_path, {"later": SetLater()}, keep_objects=True)
    for dest, options in [("a.safetensors", {}), ("a.pt", {"select": "*"}), ("a.pt", {"manifest": True})]:
        with pytest.raises(ValueError, match="only in one torch file"):
            lazyckpt.convert(tmp_path / "in.ckpt", tmp_path / dest, keep_objects=True, **options)
    assert [path.name for path in tmp_path.iterdir()] == ["in.ckpt"]


def test_a_lost_factory_is_named(tmp_path):
    saved = {"w": torch.ones(2), "kept": collections.defaultdict(list), "rows": collections.defaultdict(Row, a=1)}
    torch.save(saved, tmp_path / "in.pt")
    with pytest.warns(UserWarning, match="'rows' is written as a defaultdict with no factory") as caught:
        lazyckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt", keep_objects=True)
    assert len(caught) == 1
    assert torch.load(tmp_path / "out.pt", weights_only=False)["rows"] == {"a": 1}


class Tagged(torch.Tensor):
    pass


def test_a_lost_tensor_class_is_named(tmp_path):
    noted = torch.ones(2)
    noted.note = "plain"
    torch.save({"noted": noted, "w": torch.ones(2).as_subclass(Tagged)}, tmp_path / "in.pt")
    with pytest.warns(UserWarning, match="Tagged, such as 'w', are written as plain tensors") as caught:
        lazyckpt.convert(tmp_path / "in.pt", tmp_path / "out.pt", keep_objects=True)
    assert len(caught) == 1


def test_kept_arrays_are_compared_with_their_checksums(tmp_path):
    source, array = tmp_path / "in.npz", np.arange(5000.0)
    np.savez(source, w=array)
    source.write_bytes(source.read_bytes().replace(array[4000].tobytes(), bytes(8)))
    with pytest.raises(lazyckpt.IntegrityError):
        lazyckpt.convert(source, tmp_path / "out.pt", keep_objects=True)
    assert not (tmp_path / "out.pt").exists()
    lazyckpt.convert(source, tmp_path / "out.pt", keep_objects=True, check=False)


def training():
    shared = {"m": torch.zeros(2), "step": 3}
    weights = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)).state_dict()
    return {"epoch": 3, "state_dict": weights, "optimizers": [shared, {"m": torch.ones(2)}], "last": shared}


def test_drop_removes_subtrees_and_keeps_the_rest(tmp_path):
    loaded, result = converted(tmp_path, training(), drop=["optimizers.0.m", "optimizers.1", "state_dict.1", "epoch"])
    assert list(loaded) == ["state_dict", "optimizers", "last"] and result.left_out == {}
    assert loaded["optimizers"] == [{"step": 3}, None] and list(loaded["last"]) == ["m", "step"]
    assert list(loaded["state_dict"]) == ["0.weight", "0.bias"] and loaded["state_dict"]._metadata


def test_drop_serves_flat_formats_and_goes_after_under(tmp_path):
    torch.save(training(), tmp_path / "in.pt")
    assert main(["convert", str(tmp_path / "in.pt"), str(tmp_path / "a.safetensors"), "--drop", "optimizers"]) == 0
    lazyckpt.convert(tmp_path / "a.safetensors", tmp_path / "b.npz", under="state_dict", drop="0")
    assert list(np.load(tmp_path / "b.npz")) == ["1.weight", "1.bias"]


def test_drop_reaches_into_objects(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    saved = {"model": model, "table": Table(a=1, b=2), "args": argparse.Namespace(a=1, b=2), "config": Config(1)}
    loaded, _ = converted(tmp_path, saved, drop=["model.1", "table.a", "args.b", "config.width"], keep_objects=True)
    assert len(loaded["model"]) == 1 and loaded["table"] == {"b": 2}
    assert vars(loaded["args"]) == {"a": 1} and vars(loaded["config"]) == {}


def test_a_path_that_leads_nowhere_is_an_error(tmp_path):
    with pytest.raises(KeyError, match=r"no 'optimizer' to drop.*optimizers"):
        converted(tmp_path, training(), drop="optimizer")


def test_flattening_points_to_drop(tmp_path):
    with pytest.warns(UserWarning, match="--drop"):
        converted(tmp_path, training(), exclude="optimizers.*")
    assert converted(tmp_path, training()["state_dict"], exclude="0.*")[1].warnings == []


def test_subclasses_of_dict_and_list_become_plain_data(tmp_path):
    table = Table(w=torch.ones(2), row=Row([1, Config(2), Table(a=1)]), model=torch.nn.Linear(1, 1))
    table.w, table.note = table["w"], "an attribute"
    with pytest.warns(UserWarning, match="is written as plain data"):
        loaded, result = converted(tmp_path, {"table": table})
    assert loaded["table"]["row"] == [1, None, {"a": 1}] and list(loaded["table"]) == ["w", "row", "model"]
    assert list(loaded["table"]["model"]) == ["weight", "bias"]
    assert list(result.left_out) == ["table.row.1", "table.model", "table.note"]


def test_a_tensor_in_an_attribute_of_a_dict_is_not_lost(tmp_path):
    table = Table(a=torch.ones(1))
    table.b = torch.zeros(1)
    assert list(converted(tmp_path, {"table": table})[0]["table"]) == ["a", "b"]


def test_omegaconf_configs_are_indexed_and_become_plain_data(tmp_path):
    plain = {"rate": 0.1, "model": {"sizes": [1, {"a": None}], "empty": {}}, "same": "${rate}", "later": "???"}
    with pytest.warns(UserWarning, match="omegaconf"):
        loaded, result = converted(tmp_path, {"w": torch.ones(1), "config": OmegaConf.create(plain)})
    assert loaded["config"] == plain and result.left_out == {}
    config = lazyckpt.open(tmp_path / "in.ckpt").tree["config"]
    assert isinstance(config, lazyckpt.Opaque) and config["model"]["sizes"][1]["a"] is None
    assert list(config) == list(plain) and "rate" in config and config.get("rate") == 0.1
    assert config["model"]["sizes"][:1] == [1] and dict(config["model"]["empty"]) == {}
    kept, _ = converted(tmp_path, {"config": OmegaConf.create(plain)}, keep_objects=True, drop="config.model.sizes")
    assert kept["config"].same == 0.1 and kept["config"].model == {"empty": {}}


def test_other_objects_cannot_be_indexed(saved):
    config = lazyckpt.open(saved({"config": Config(1)})).tree["config"]
    with pytest.raises(TypeError, match="not a dict or a list"):
        config["width"]
    assert config


@pytest.mark.parametrize("dest", ["out.pt", "out.safetensors"])
def test_messages_name_the_class_of_a_wrapper_tensor(saved, tmp_path, dest):
    source = saved({"weight": Wrapper(torch.ones(2, 2)), "bias": Wrapper(torch.ones(2))})
    with pytest.warns(UserWarning, match=r"weight is a \S+Wrapper \(as are 1 more\).*\(weight\.codes\)"):
        assert lazyckpt.convert(source, tmp_path / dest).left_out == {}
    assert list(lazyckpt.open(tmp_path / dest)) == ["weight.codes", "bias.codes"]
    with pytest.raises(lazyckpt.CheckpointError, match=r"saved as \S+Wrapper.*'weight', 'bias'"):
        lazyckpt.open(source).load_into(torch.nn.Linear(2, 2))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_a_stripped_lightning_checkpoint_loads(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self, root, mode, schedule, config, extra):
            super().__init__()
            self.save_hyperparameters()
            self.layer = torch.nn.Linear(4, config.width)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    model = Model(pathlib.Path("data"), Mode.FAST, Schedule(5), Config(3), OmegaConf.create({"a": [1, "${a.0}"]}))
    trainer = lightning.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False)
    trainer.fit(model, torch.utils.data.DataLoader(torch.randn(4, 4), 2))
    trainer.save_checkpoint(source := str(tmp_path / "last.ckpt"))
    small = str(tmp_path / "small.ckpt")
    assert main(["convert", source, small, "--drop", "optimizer_states", "--keep-objects"]) == 0
    assert "optimizer_states" not in torch.load(small, weights_only=False)
    loaded = Model.load_from_checkpoint(small, weights_only=False)
    assert loaded.hparams == model.hparams and torch.equal(loaded.layer.weight, model.layer.weight)
