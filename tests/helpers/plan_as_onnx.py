"""Stands in for Triton's TensorRT backend: `model.plan` holds ONNX. That tests a configuration, and not the backend."""

from pathlib import Path

import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, args):
        plan = Path(args["model_repository"], args["model_version"], "model.plan")
        self.session = onnxruntime.InferenceSession(plan.read_bytes())

    def execute(self, requests):
        return [self.answer({each.name(): each.as_numpy() for each in request.inputs()}) for request in requests]

    def answer(self, feed):
        results = zip(self.session.get_outputs(), self.session.run(None, feed))
        return triton.InferenceResponse([triton.Tensor(output.name, array) for output, array in results])
