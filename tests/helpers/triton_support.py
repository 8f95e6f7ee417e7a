"""Triton's real schema, and the rules by which its server and its TensorRT backend accept a configuration."""

import functools
import importlib.util
from pathlib import Path

import pytest
from google.protobuf import text_format

TYPES = {"FLOAT": "FP32", "HALF": "FP16"}


@functools.cache
def schema():
    """`model_config_pb2` on its own: the package around it would import grpc."""
    package = importlib.util.find_spec("tritonclient") or pytest.skip("tritonclient is not installed")
    path = Path(package.submodule_search_locations[0], "grpc", "model_config_pb2.py")
    spec = importlib.util.spec_from_file_location("model_config_pb2", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def read_config(model):
    """The configuration in a model's folder, once it passes what the server checks of every model."""
    config = text_format.Parse((model / "config.pbtxt").read_text(), schema().ModelConfig())
    assert config.name == model.name and (model / "1").is_dir()
    for each in (*config.input, *config.output):
        assert each.data_type and each.dims and all(size >= 1 or size == -1 for size in each.dims)
        assert not each.HasField("reshape") or (config.max_batch_size and list(each.dims) == [1])
        assert not each.is_shape_tensor or config.platform == "tensorrt_plan"
    assert not config.HasField("dynamic_batching") or config.max_batch_size > 1
    return config


def full_shape(config, tensor):
    return [-1] * (config.max_batch_size > 0) + list(
        tensor.reshape.shape if tensor.HasField("reshape") else tensor.dims
    )


def type_of(tensor):
    return schema().DataType.Name(tensor.data_type).removeprefix("TYPE_")


def shapes_agree(left, right):
    return len(left) == len(right) and all(a == b or -1 in (a, b) for a, b in zip(left, right))


def assert_fits_network(config, onnx_path):
    """Against the network that NVIDIA's own parser makes of the stage."""
    trt = pytest.importorskip("tensorrt_rtx")
    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network = builder.create_network(0)
    parser = trt.OnnxParser(network, logger)
    assert parser.parse_from_file(str(onnx_path))
    inputs = {each.name: each for each in map(network.get_input, range(network.num_inputs))}
    outputs = {each.name: each for each in map(network.get_output, range(network.num_outputs))}
    for declared, real in ((config.input, inputs), (config.output, outputs)):
        assert sorted(each.name for each in declared) == sorted(real)
        for each in declared:
            tensor = real[each.name]
            assert type_of(each) == TYPES.get(tensor.dtype.name, tensor.dtype.name)
            assert shapes_agree(full_shape(config, each), list(tensor.shape))
            assert not config.max_batch_size or tensor.shape[0] == -1
    assert [each.is_shape_tensor for each in config.input] == [
        inputs[each.name].is_shape_tensor for each in config.input
    ]


def assert_sound_ensemble(config, repository):
    """Every tensor is written once before it is read, is read, and has one type and shape."""
    known = {each.name: each for each in config.input}
    unread = set(known)

    def assert_alike(tensor, name):
        assert tensor.data_type == known[name].data_type and shapes_agree(tensor.dims, known[name].dims)
        unread.discard(name)

    for step in config.ensemble_scheduling.step:
        model = read_config(repository / step.model_name)
        assert sorted(step.input_map) == sorted(each.name for each in model.input) and step.output_map
        for each in model.input:
            assert_alike(each, step.input_map[each.name])
        results = {each.name: each for each in model.output}
        for own, shared in step.output_map.items():
            assert shared not in known
            known[shared] = results[own]
            unread.add(shared)
    for each in config.output:
        assert_alike(each, each.name)
    assert not unread
