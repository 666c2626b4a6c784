"""The `gradwire` command, run as a subprocess."""

import json
import os
import signal
import subprocess
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy import optimize

from support.graphs import formulas, node
from support.server import COMMAND

X = np.arange(8.0)
Y = np.array([5.1, 2.9, 1.9, 1.1, 0.7, 0.45, 0.2, 0.17])
DECAY = ["y ~ a * exp(-b * x)", "--start", "a=1", "--start", "b=0.5"]


@pytest.fixture
def gradwire(tmp_path, url, monkeypatch):
    """Return a function that runs the command beside a data.csv, checks its exit status, and returns its output."""
    monkeypatch.setenv("GRADWIRE_URL", url)
    monkeypatch.chdir(tmp_path)
    rows = [f"{x};{y};{0.1 + x / 100};{'AB'[int(x) % 2]}".replace(".", ",") for x, y in zip(X, Y, strict=True)]
    (tmp_path / "data.csv").write_text("\n".join(["Run 7", "X (s);Y;Error of y;Arm", *rows]))

    def run(*arguments, status=0, warnings=0):
        done = subprocess.run([COMMAND, *arguments], capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert len(done.stderr.splitlines()) == (status > 1) + warnings
        return json.loads(done.stdout) if "--json" in arguments else done.stdout or done.stderr

    return run


def test_a_fit_needs_no_server_and_matches_scipy(gradwire, monkeypatch):
    monkeypatch.delenv("GRADWIRE_URL")
    fit = gradwire("fit", "data.csv", *DECAY, "--sigma", "Error of y", "--json")
    best, covariance = optimize.curve_fit(
        lambda x, a, b: a * np.exp(-b * x), X, Y, sigma=0.1 + X / 100, absolute_sigma=True, ftol=1e-14
    )
    np.testing.assert_allclose(list(fit["parameters"].values()), best, 1e-6)
    np.testing.assert_allclose(list(fit["standard_errors"].values()), np.sqrt(covariance.diagonal()), 1e-5)


@pytest.mark.parametrize(
    ("formula", "texts"),
    [
        ("y ~ a * exp(-b * x)", {"X (s)", "Y", "95% band", "residual"}),
        ("y ~ a[arm] * exp(-b * `X (s)`)", {"X (s)", "A", "B"}),
        ("y ~ a[arm] + 0 * b", {"fitted value", "A", "B"}),
        ("log(y) ~ a - b * (x - std(x))", {"fitted value"}),
    ],
)
def test_a_plot_names_what_it_shows(gradwire, tmp_path, formula, texts):
    (tmp_path / "matplotlibrc").write_text("svg.fonttype: none")
    assert "std. error" in gradwire("fit", "data.csv", formula, *DECAY[1:], "--plot", "fit.svg")
    assert texts <= set(ElementTree.parse(tmp_path / "fit.svg").getroot().itertext())


def test_a_model_from_a_file_needs_no_start_and_predicts(gradwire, tmp_path):
    (tmp_path / "decay.txt").write_text("y ~ a[arm] * exp(-b * x)\nhalf_life = log(2) / b\n")
    fit = gradwire("fit", "data.csv", "decay.txt", "--predict", "x=[0, 1]", "--predict", "arm=B", "--json")
    assert fit["prediction"]["value"][0] == pytest.approx(fit["parameters"]["a"][1])
    assert fit["derived"]["half_life"]["value"] == pytest.approx(np.log(2) / fit["parameters"]["b"])


def test_user_errors_end_with_one_line_and_a_status(gradwire):
    assert "none.csv: No such file" in gradwire("fit", "none.csv", *DECAY, status=2)
    assert "did you mean 'Arm'" in gradwire("fit", "data.csv", "y ~ a[arms] * x", status=2)
    problem = gradwire("fit", "data.csv", "arm ~ a * x", "--start", "a=1", "--json", status=2)["error"]
    assert problem == {"code": "bad_table", "detail": "row 3, column 'Arm': 'A' is not a number"}
    assert "no answer" in gradwire("sessions", "--url", "http://127.0.0.1:1", status=3)


def test_an_interrupted_fit_does_not_look_like_one_that_did_not_converge(tmp_path):
    os.mkfifo(pipe := tmp_path / "data.csv")
    command = [COMMAND, "fit", pipe, "y ~ a * x"]
    # A process that a script has started in the background would otherwise pass on that it ignores the signal.
    options = {"stderr": subprocess.PIPE, "preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    with subprocess.Popen(command, **options) as fit, pipe.open("w"):  # Opening waits until the command reads.
        fit.send_signal(signal.SIGINT)
        assert (fit.stderr.read(), fit.wait()) == (b"gradwire: interrupted\n", 130)


def test_a_graph_file_runs_on_a_data_file(gradwire, tmp_path):
    nodes = [node("x", "input", shape=["n"]), node("k", "parameter", value=1), *formulas(total="k * sum(x)")]
    (tmp_path / "graph.json").write_text(json.dumps(nodes))
    assert gradwire("run", "graph.json", "--data", "data.csv", warnings=2) == "total = 28.\n"
    result = gradwire("run", "graph.json", "--of", "total", "--input", "x=[1, 2]", "--input", "k=3", "--json")
    assert result == {"values": {"total": 9}, "gradients": {"k": 3}}


def test_sessions_are_saved_loaded_listed_and_deleted(gradwire, client):
    client.session([node("w", "parameter", value=4)], id="original")
    gradwire("save", "original", "w.safetensors")
    assert gradwire("load", "w.safetensors", "--id", "copy") == "copy\n"
    assert client.attach("copy").tensors()["w"] == 4
    assert "did you mean 'copy'" in gradwire("delete", "original", "cpy", status=2)
    assert {"original", "copy"} <= {line.split()[0] for line in gradwire("sessions").splitlines()}
    gradwire("delete", "original", "copy")
    assert not {"original", "copy"} & {summary["id"] for summary in gradwire("sessions", "--json")["sessions"]}


def test_sample_saves_its_draws_and_plots_them(gradwire, tmp_path):
    model = ["sample", "data.csv", "y ~ a[arm] * exp(-b * x)", "--seed", "1", "--mass", "dense"]
    report = gradwire(*model, "--save", "draws.csv", "--plot", "draws.svg", "--json")
    draws = np.genfromtxt(tmp_path / "draws.csv", delimiter=",", names=True, deletechars="")
    assert draws.dtype.names == (".chain", ".iteration", "a[A]", "a[B]", "b", "residual_sd", "lp__", "divergent__")
    assert (len(draws), draws["b"].mean()) == (4000, pytest.approx(report["summary"]["b"]["mean"]))
    assert ElementTree.parse(tmp_path / "draws.svg").getroot().tag.endswith("svg")
    assert "take more draws" in gradwire(*model, "--draws", "20", "--save", "draws.npz", status=1)
    assert np.load(tmp_path / "draws.npz")["a"].shape == (4, 20, 2)


def test_a_fit_without_a_server_reads_its_request_and_its_settings_as_a_server_does(gradwire, monkeypatch):
    arguments = "fit", "data.csv", *DECAY, "--predict", "x=[1,2]", "--json"
    remote = gradwire(*arguments)
    monkeypatch.delenv("GRADWIRE_URL")
    assert gradwire(*arguments) == remote
    monkeypatch.setenv("GRADWIRE_MAX_CALL_SECONDS", "soon")
    assert "GRADWIRE_MAX_CALL_SECONDS" in gradwire("fit", "data.csv", *DECAY, status=2)
    monkeypatch.setenv("GRADWIRE_MAX_CALL_SECONDS", "0.0001")
    assert "stopped after 0.0001 s" in gradwire("fit", "data.csv", *DECAY, status=2)
