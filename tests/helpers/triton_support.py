"""Triton's real schema, and the rules by which its server and its TensorRT backend accept a configuration; and a live server."""

import contextlib
import functools
import importlib.util
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import attrs
import pytest
from google.protobuf import text_format

from tools import tool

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


@contextlib.contextmanager
def live_triton(scratch):
    """A server on the loopback address, whose Python has numpy and onnxruntime and no trtc. It loads models on request."""
    venv = tool("triton")
    (site,) = venv.glob("lib/*/site-packages")
    http = importlib.import_module("tritonclient.http")
    server, backends, log = site / "pytriton" / "tritonserver", scratch / "backends", scratch / "triton.log"
    (backends / "tensorrt").mkdir(parents=True)
    (backends / "python").symlink_to(server / "backends" / "python")
    shutil.copy(Path(__file__).with_name("plan_as_onnx.py"), backends / "tensorrt" / "model.py")
    (repository := scratch / "repo").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--http-address=127.0.0.1 --http-port={port} --model-control-mode=explicit --exit-timeout-secs=2".split()
    flags += [f"--allow-{each}=false" for each in ("grpc", "metrics", "sagemaker", "vertex-ai")]
    command = [server / "bin" / "tritonserver", f"--model-repository={repository}", f"--backend-directory={backends}"]
    libraries = f"{sys.base_prefix}/lib:{site}/nvidia_pytriton.libs"
    # The backend ignores PYTHONPATH, and takes the environment of the first python3 that it finds.
    env = {"PATH": f"{venv}/bin:{os.defpath}", "LD_LIBRARY_PATH": libraries}
    with log.open("w") as output:
        process = subprocess.Popen([*command, *flags], env=os.environ | env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while "Started HTTPService" not in log.read_text() or not listens(port):  # it says so before it does
            assert process.poll() is None and time.monotonic() < deadline, log.read_text()
            time.sleep(0.05)
        yield LiveTriton(http, f"127.0.0.1:{port}", repository, log)
    finally:
        process.terminate()
        process.wait(60)


def listens(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@attrs.frozen
class LiveTriton:
    http: object
    address: str
    repository: Path
    log: Path

    def client(self):
        """One for each call, as they are not for several threads."""
        return self.http.InferenceServerClient(self.address)

    def ask(self, model, feed, **options):
        from tritonclient.utils import np_to_triton_dtype

        inputs = [self.http.InferInput(name, x.shape, np_to_triton_dtype(x.dtype)) for name, x in feed.items()]
        for each, array in zip(inputs, feed.values()):
            each.set_data_from_numpy(array)
        with self.client() as client:
            result = client.infer(model, inputs, **options)
        return {each["name"]: result.as_numpy(each["name"]) for each in result.get_response()["outputs"]}
