"""ONNX, Flax and torch.export files, assembled from their layouts so that they are as small as can be."""

import io
import json
import struct
import zipfile

import msgspec


def field(number, value):
    """Of a protocol buffer. Numbers and lengths are below 16,384."""

    def varint(n):
        return bytes([n] if n < 0x80 else [n & 0x7F | 0x80, n >> 7])

    return (
        varint(8 * number) + varint(value)
        if isinstance(value, int)
        else varint(8 * number + 2) + varint(len(value)) + value
    )


def onnx():
    def tensor(name, code, dims, *more):
        return b"".join([*(field(1, size) for size in dims), field(2, code), field(8, name), *more])

    def constant(name, *attribute):
        return field(1, field(2, name) + field(4, b"Constant") + field(5, b"".join(attribute)))

    place = field(13, field(1, b"location") + field(2, b"data")) + field(13, field(1, b"offset") + field(2, b"2"))
    inner = constant(b"c", field(1, b"value_ints"), field(8, 3), field(8, 300))
    initializers = [
        tensor(b"raw", 1, [2], field(9, struct.pack("<2f", 1, 2))),
        tensor(b"varints", 7, [1, 2], field(7, b"\x01\x81\x01")),
        tensor(b"int4", 22, [3], field(9, b"\x8f\x07")),
        tensor(b"external", 5, [2], place, field(14, 1)),
    ]
    graph = constant(b"k", field(1, b"value"), field(5, tensor(b"", 11, [], field(10, struct.pack("<d", 3)))))
    graph += field(1, field(4, b"If") + field(5, field(1, b"then_branch") + field(6, inner)))
    graph += b"".join(field(5, each) for each in initializers)
    graph += field(15, field(1, tensor(b"s", 2, [1], field(9, b"\7"))) + field(3, 4))
    return {"model.onnx": field(1, 8) + field(2, b"p") + field(7, graph) + field(8, field(2, 17)), "data": b"..abcd"}


def flax():
    def array(shape, dtype, data, code=1):
        return msgspec.msgpack.Ext(code, msgspec.msgpack.encode([shape, dtype, data]))

    chunks = {"0": array([3], "uint8", b"abc"), "1": array([1], "uint8", b"d")}
    chunked = {"__msgpack_chunked_array__": True, "shape": {"0": 2, "1": 2}, "chunks": chunks}
    params = {"kernel": array([1, 2], "bfloat16", b"\1\2\3\4"), "large": chunked}
    return msgspec.msgpack.encode({"params": params, "step": array([], "int16", b"\3\0", 3), "rates": [0.5, -300]})


def torch_export():
    meta = {
        "dtype": 3,
        "sizes": [{"as_int": 2}],
        "strides": [{"as_int": 2}],
        "storage_offset": {"as_int": 1},
        "device": {"type": "cpu"},
    }
    config = {"config": {"w": {"path_name": "weight_0", "is_param": True, "tensor_meta": meta}}}
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("m/data/weights/weight_0", b"abcdefgh")
        archive.writestr("m/data/weights/model_weights_config.json", json.dumps(config))
        archive.writestr("m/archive_format", "pt2")
    return buffer.getvalue()


def samples():
    return {"onnx": onnx(), "flax-msgpack": flax(), "torch-export": torch_export()}
