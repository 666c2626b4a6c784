"""The value and gradient of Rosenbrock's function of 1,000 variables, at a point that comes with the call."""

import httpx
import numpy as np
from harness import seconds_each, server

import gradwire as gw
from gradwire_server.protocol.codecs import MSGPACK, decode, encode_msgpack


def main() -> None:
    w, point = gw.parameter("w", np.zeros(1000)), np.linspace(-1, 1, 1000)
    loss = gw.sum(100 * (w[1:] - w[:-1] ** 2) ** 2 + (1 - w[:-1]) ** 2).named("loss")
    headers = {"Content-Type": MSGPACK, "Accept": MSGPACK}
    with server() as client, httpx.Client(base_url=client.url, headers=headers, trust_env=False) as http:
        session = client.session(loss)

        def over_http() -> object:
            body = encode_msgpack({"of": "loss", "inputs": {"w": point}})
            return decode(http.post(f"/v1/sessions/{session.id}/backward", content=body).content, MSGPACK)

        calls = {
            "An empty `/healthz`, by httpx": lambda: http.get("/healthz"),
            "Value and gradient, by httpx": over_http,
            "Value and gradient, by the Python client on the channel": lambda: session.backward(
                loss, inputs={w: point}
            ),
        }
        print("| Call | µs |\n|---|--:|")
        for name, call in calls.items():
            print(f"| {name} | {seconds_each(lambda count, call=call: all(call() for _ in range(count))) * 1e6:.0f} |")


if __name__ == "__main__":
    main()
