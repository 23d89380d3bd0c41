import ml_dtypes
import numpy as np
import pytest
import torch

import lazyckpt
from tests.reference import NUMERIC, as_numpy, assert_same, random_tensor

onnx = pytest.importorskip("onnx")
from onnx import helper, numpy_helper  # noqa: E402

NARROW = {"int4": "int8", "uint4": "uint8", "int2": "int8", "uint2": "uint8", "float4_e2m1fn": "float32"}


def model_of(initializers=(), nodes=(), **more):
    graph = helper.make_graph(list(nodes), "main", [], [], list(initializers), **more)
    return helper.make_model(graph, producer_name="größe")


def typed(array, name):
    return helper.make_tensor(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape, array)


def every_type():
    arrays = {name: as_numpy(random_tensor((5, 7), name)) for name in NUMERIC}
    for name in NARROW:
        codes = np.random.default_rng(0).integers(4 if "2" in name[-1] else 16, size=(5, 7), dtype=np.uint8)
        arrays[name] = codes.view(getattr(ml_dtypes, name))
    return arrays | {"scalar": np.array(-3), "empty": np.zeros((0, 4), np.float16), "a/b::c.0": np.ones(300_000, "f4")}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("way", ["raw", "typed", "one file", "a file each"])
def test_every_type_reads_as_onnx_reads_it(tmp_path, way):
    make = typed if way == "typed" else numpy_helper.from_array
    external = {"save_as_external_data": "file" in way, "all_tensors_to_one_file": way == "one file"}
    onnx.save(
        model_of(make(*each[::-1]) for each in every_type().items()), tmp_path / "m.onnx", size_threshold=0, **external
    )
    expected = {each.name: numpy_helper.to_array(each) for each in onnx.load(tmp_path / "m.onnx").graph.initializer}
    checkpoint = lazyckpt.open(tmp_path)
    assert (checkpoint.format, list(checkpoint)) == ("onnx", list(expected))
    assert checkpoint.metadata["producer_name"] == "größe"
    assert checkpoint.metadata["opset_import"] == {"": onnx.defs.onnx_opset_version()}
    for name, array in checkpoint.load().items():
        values = expected[name].astype(NARROW[name]) if name in NARROW else expected[name]
        assert_same(array, values)
        if array.ndim == 2 and array.size:
            assert checkpoint[name].stored_as == name
            assert_same(checkpoint[name][[3, 1], 1::2].numpy(), values[[3, 1], 1::2])


def test_the_tensors_of_nodes_subgraphs_and_functions():
    def constant(name, value):
        return helper.make_node("Constant", [], [name], value=numpy_helper.from_array(np.array(value)))

    def branch(value):
        return helper.make_graph([constant("c", value)], "b", [], [], [typed(np.array([value]), f"inner{value}")])

    nodes = [
        constant("top", [1.5]),
        helper.make_node("Constant", [], ["ints"], value_ints=[-1, 300]),
        helper.make_node("Constant", [], ["float"], value_float=0.25),
        helper.make_node("ConstantOfShape", ["ints"], ["filled"], value=typed(np.array([7]), "")),
        helper.make_node("If", ["x"], ["y"], then_branch=branch(2), else_branch=branch(3)),
        helper.make_node("Transpose", ["y"], ["z"], perm=[1, 0]),
    ]
    sparse = helper.make_sparse_tensor(typed(np.array([4.0]), "s"), typed(np.array([5]), "i"), [2, 3])
    model = model_of([typed(np.array([9]), "w")], nodes, sparse_initializer=[sparse])
    model.functions.append(helper.make_function("mine", "f", [], ["k"], [constant("k", 8)], []))
    assert {name: array.tolist() for name, array in lazyckpt.open(model.SerializeToString()).load().items()} == {
        "w": [9],
        "s.values": [4.0],
        "s.indices": [5],
        "s.shape": [2, 3],
        "top": [1.5],
        "ints": [-1, 300],
        "float": 0.25,
        "filled.value": [7],
        "inner3": [3],
        "c": 3,
        "inner2": [2],
        "c#1": 2,
        "k": 8,
    }


def test_opening_skips_the_data():
    data = model_of(numpy_helper.from_array(np.ones(250_000, "f4"), f"w{n}") for n in range(8)).SerializeToString()
    assert lazyckpt.open(data).stats.bytes_read < len(data) / 100


@pytest.mark.parametrize(
    ("location", "cause"),
    [("../secret", "not within its folder"), ("/secret", "not within its folder"), ("gone", "gone, is missing")],
)
def test_a_tensor_that_cannot_be_read_blocks_only_itself(tmp_path, location, cause):
    (tmp_path / "secret").write_bytes(bytes(8))
    (folder := tmp_path / "model").mkdir()
    outside = onnx.TensorProto(name="outside", dims=[2], data_type=1, data_location=1)
    outside.external_data.add(key="location", value=location)
    words = helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"text"])
    (folder / "m.onnx").write_bytes(model_of([outside, words, typed(np.ones(2), "w")]).SerializeToString())
    checkpoint = lazyckpt.open(folder)
    assert checkpoint["w"].numpy().tolist() == [1, 1]
    with pytest.raises(lazyckpt.CheckpointError, match=cause):
        checkpoint["outside"].numpy()
    with pytest.raises(lazyckpt.CheckpointError, match="words.*string"):
        checkpoint["words"].numpy()


@pytest.mark.parametrize("data", [{"int64_data": [1, 2, 3]}, {"int64_data": [300]}, {"raw_data": bytes(24)}, {}])
def test_data_that_does_not_fit_its_shape(data):
    model = model_of([onnx.TensorProto(name="w", dims=[2], data_type=onnx.TensorProto.INT64, **data)])
    with pytest.raises(lazyckpt.FormatError, match="'w'.*needs"):
        lazyckpt.open(model.SerializeToString()).load()


def test_a_folder_opens_the_checkpoint_and_not_its_export(tmp_path):
    onnx.save(model_of([typed(np.ones(2), "w")]), tmp_path / "model.onnx")
    torch.save({"w": torch.ones(2)}, tmp_path / "last.pt")
    assert lazyckpt.open(tmp_path).format == "torch-zip"
    assert lazyckpt.open(tmp_path, format="onnx").format == "onnx"


@pytest.mark.slow
def test_a_published_model():
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    except Exception as error:
        pytest.skip(f"Xenova/all-MiniLM-L6-v2 cannot be fetched: {type(error).__name__}")
    with open(path, "rb") as file:
        assert lazyckpt.open(path).stats.bytes_read < 0.05 * file.seek(0, 2)
    loaded = lazyckpt.open("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").load()
    initializers = onnx.load(path).graph.initializer
    assert len(initializers) > 100
    for each in initializers:
        assert_same(loaded[each.name], numpy_helper.to_array(each))
