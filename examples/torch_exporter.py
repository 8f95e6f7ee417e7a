"""An exporter that hands the in-memory IR of torch.onnx.export to trtc. Needs torch and onnxscript."""

import torch

import trtc


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = torch.nn.LayerNorm(128), torch.nn.Linear(128, 128)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.gelu(self.linear(self.norm(x))).mean(-2)


block, sample = Block().eval(), torch.randn(2, 5, 128)
exported = torch.onnx.export(block, (sample,), dynamo=True, dynamic_shapes={"x": {0: "batch"}}, verbose=False)

# Either take the whole job: legalized, verified, with a profile and a manifest...
trtc.compile(exported.model, target="orin").save("block.trtc")

# ...or run only the pass manager, and keep the exporter's own way of saving.
exported.model = trtc.default_pipeline("orin")(exported.model).model
exported.save("block.onnx")

(answer,) = trtc.load("block.trtc").run({"x": sample.numpy()}).values()
torch.testing.assert_close(torch.from_numpy(answer), block(sample))
print("block.trtc matches PyTorch")
