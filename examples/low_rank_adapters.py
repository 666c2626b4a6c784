"""Fine-tunes low-rank adapters on a published sentence encoder, exports the result, and runs that in ONNX Runtime.

It needs the packages huggingface_hub, onnxruntime and tokenizers (1.0 or later).
"""

from pathlib import Path

import numpy as np
import onnxruntime
import typer
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import gradwire as gw

MODEL = "Xenova/all-MiniLM-L6-v2"
RANK = 4
# The encoder places sentences by their topic. The adapters teach it to place them by whether they praise or complain.
TOPICS = ["soup", "hotel", "battery", "film", "delivery", "teacher", "garden", "printer"]
VERDICTS = {1: ["was wonderful", "made my day", "is the best in town"], -1: ["was awful", "let me down", "is a waste"]}
HELD_OUT = {1: ["What a fine concert", "I love this bicycle"], -1: ["What a poor concert", "I hate this bicycle"]}


def add_adapters(session: gw.Session) -> None:
    """Add `x @ down @ up` to each attention's query and value. `up` starts at 0, so the model starts as it was."""
    nodes = {node["name"]: node for node in session.graph()["nodes"]}
    changed = []
    for name, node in nodes.items():
        if node["op"] == "matmul" and ("_query_" in name or "_value_" in name):
            x, weight = (session[source] for source in node["inputs"])
            rows, columns = weight.shape
            down = gw.parameter(f"{name}.down", shape=[rows, RANK], init=gw.init.Normal(std=0.05), dtype="float32")
            up = gw.parameter(f"{name}.up", shape=[RANK, columns], init=gw.init.Zeros(), dtype="float32")
            changed.append((x @ weight + x @ down @ up).named(name))
    session.replace(changed)


def main(output: Path = Path("adapted.onnx"), steps: int = 40, url: str | None = None) -> None:
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()

    def encode(sentences: dict[int, list[str]]) -> dict[str, np.ndarray]:
        found = tokenizer.encode_batch([text for texts in sentences.values() for text in texts], padding=Padding())
        fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
        return {name: np.array([getattr(x, field) for x in found]) for name, field in fields.items()}

    training = {side: [f"The {topic} {end}" for topic in TOPICS for end in ends] for side, ends in VERDICTS.items()}
    with gw.connect(url) as client, client.load(hf_hub_download(MODEL, "onnx/model.onnx"), trainable=[]) as session:
        add_adapters(session)
        tokens, mask = session["last_hidden_state"], session["attention_mask"][..., None]
        embedding = gw.normalize(gw.sum(tokens * mask, axis=1)).named("embedding")
        side = gw.input("side", ["batch_size"], dtype="float32")
        loss = gw.mse_loss(embedding @ embedding.T, (1 + side[:, None] * side) / 2)

        def separation(vectors: np.ndarray) -> float:
            """How much nearer a held-out sentence is to one of its side than to its opposite on the same topic."""
            return float(vectors[0] @ (vectors[1] - vectors[2]) + vectors[3] @ (vectors[2] - vectors[1])) / 2

        before = session.forward(embedding, inputs=encode(HELD_OUT))[embedding]
        session.assign({**encode(training), side: np.repeat(list(training), len(training[1]))})
        session.train(loss, gw.optim.Adam(lr=0.005), steps=steps, batch_size=16, over="batch_size")
        after = session.forward(embedding, inputs=encode(HELD_OUT))[embedding]
        session.export(output, embedding)

    (exported,) = onnxruntime.InferenceSession(output).run(None, encode(HELD_OUT))
    print(f"separation {separation(before):.2f} before, {separation(after):.2f} after")
    print(f"ONNX Runtime differs by {abs(exported - after).max():.1e}")


if __name__ == "__main__":
    typer.run(main)
