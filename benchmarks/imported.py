"""Measures the forward passes of models from ONNX: beside ONNX Runtime, and at sizes that they have not yet met."""

import functools
import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch
from harness import fresh_client, print_heading, print_row, repeater, time_call, time_interleaved
from huggingface_hub import hf_hub_download
from torch import nn

from gradwire_engine.model.feed import Feed
from gradwire_engine.model.model import Backend
from gradwire_engine.model.queries import forward
from gradwire_engine.runtime.thread_pool import ThreadPool
from gradwire_server.protocol.params import NewSessionParams
from gradwire_server.sessions.onnx import decode_onnx

POOL = ThreadPool()
rng = np.random.default_rng(0)


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.main = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = convolution(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.main(x) + self.shortcut(x))


def export_resnet(path: Path) -> Path:
    """Write a ResNet-18 with random weights."""
    blocks = itertools.starmap(Residual, itertools.pairwise([64, 64, 64, 128, 128, 256, 256, 512, 512]))
    stem = convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    network = nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, 1000)).eval()
    options = {"input_names": ["x"], "dynamic_shapes": [{0: "batch"}], "external_data": False, "verbose": False}
    torch.onnx.export(network, (torch.zeros(2, 3, 224, 224),), path, **options)
    return path


def text(batch: int, length: int) -> dict[str, Any]:
    ids = rng.integers(0, 9999, (batch, length))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def compare(path: Path, cases: dict[str, dict[str, Any]]) -> None:
    model = decode_onnx(path.read_bytes(), NewSessionParams())
    model.backend = Backend(POOL)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = POOL.size
    options.add_session_config_entry("session.force_spinning_stop", "1")  # Its threads would slow the next run.
    session = onnxruntime.InferenceSession(path, options)
    output = session.get_outputs()[0].name
    for title, inputs in cases.items():
        ours = functools.partial(forward, model, [output], Feed(model.graph.read_values(inputs)))
        theirs = functools.partial(session.run, [output], inputs)
        np.testing.assert_allclose(ours()[output], theirs()[0], atol=1e-4)
        times = time_interleaved({"ours": repeater(ours), "theirs": repeater(theirs)})
        print_row(title, times["ours"] * 1e3, times["theirs"] * 1e3, times["theirs"] / times["ours"])


def measure_new_sizes(encoder: Path) -> None:
    print_heading(["ms for MiniLM, by the Python client", "A new size", "The same again", "Ratio"])
    with fresh_client() as client:
        session = client.load(encoder)

        def seconds(batch: int, length: int) -> float:
            return time_call(functools.partial(session.forward, "last_hidden_state", inputs=text(batch, length)))

        for batch, lengths in ((1, range(20, 40)), (4, range(20, 40)), (8, range(50, 70))):
            pairs = [(seconds(batch, length), seconds(batch, length)) for length in lengths]
            new, again = map(statistics.median, zip(*pairs, strict=True))
            print_row(f"{batch} × {lengths[0]} to {lengths[-1]} tokens", new * 1e3, again * 1e3, new / again)


def main() -> None:
    encoder = Path(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    with tempfile.TemporaryDirectory() as folder:
        resnet = export_resnet(Path(folder) / "resnet.onnx")
        print_heading(["ms for a forward pass", "gradwire", "ONNX Runtime", "Lead"])
        compare(encoder, {f"MiniLM, {b} × {n} tokens": text(b, n) for b, n in ((1, 12), (1, 32), (8, 64))})
        compare(resnet, {f"ResNet-18, batch {b}": {"x": rng.random((b, 3, 224, 224), "float32")} for b in (1, 8)})
    measure_new_sizes(encoder)


if __name__ == "__main__":
    main()
