"""The manual's examples run against a real server, and its Python passes `mypy --strict`.

A page's Python blocks make one script. A `console` block is commands after `$ `, each followed by what it prints.
Blocks marked `python3` need PyTorch, JAX or ONNX Runtime, and run with the tests of the adapters.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from support.pages import PAGES, ROOT, blocks, check_python
from support.server import COMMAND


def pages_with(language):
    return pytest.mark.parametrize(
        "page", [page for page in PAGES if blocks(page, language)], ids=lambda page: page.name
    )


@pages_with("python")
def test_python_runs_and_prints_what_its_comments_say(page, url, tmp_path):
    check_python(page, "python", url, tmp_path)


@pages_with("console")
def test_commands_print_what_is_shown(page, url, tmp_path):
    environment = os.environ | {"PATH": f"{Path(COMMAND).parent}{os.pathsep}{os.environ['PATH']}", "GRADWIRE_URL": url}
    for block in blocks(page, "console"):
        for command, shown in re.findall(r"^\$ (.*(?:\n .*)*)\n((?:[^$].*\n)*)", block, re.MULTILINE):
            command = command.replace("localhost:8000", url)
            assert (
                subprocess.check_output(command, shell=True, text=True, cwd=tmp_path, env=environment).strip()
                == shown.strip()
            )


def test_a_users_script_passes_strict_type_checking(tmp_path):
    for page in PAGES:
        (tmp_path / f"{page.stem.replace('-', '_')}_page.py").write_text("\n".join(blocks(page, "python")))
    command = [sys.executable, "-m", "mypy", "--strict", "--cache-dir", ROOT / ".mypy_cache" / "docs", "."]
    checked = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stdout


def test_the_op_reference_is_current():
    generated = subprocess.check_output([sys.executable, ROOT / "docs" / "reference.py"], text=True)
    assert generated == (ROOT / "docs" / "ops.md").read_text(), "run `make reference`"
