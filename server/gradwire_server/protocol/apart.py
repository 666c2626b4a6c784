"""Work in a process of its own, where it holds up no other call, can be stopped, and cannot crash the server."""

import subprocess
import sys
import tempfile
from contextlib import suppress

from gradwire_engine.core.allowance import take_time
from gradwire_server.protocol.codecs import Bytes

_LOOK_SECONDS = 0.05  # at whether the call has been told to stop


def run_apart(module: str, given: Bytes) -> bytes | None:
    """What a module prints when it is run on this input. None if it fails."""
    with tempfile.TemporaryFile() as source, tempfile.TemporaryFile() as printed:
        source.write(given)
        source.seek(0)
        command = [sys.executable, "-P", "-m", module]
        with subprocess.Popen(command, stdin=source, stdout=printed, stderr=subprocess.DEVNULL) as process:
            try:
                while process.poll() is None:
                    take_time()
                    with suppress(subprocess.TimeoutExpired):
                        process.wait(_LOOK_SECONDS)
            finally:
                process.kill()
        printed.seek(0)
        return None if process.returncode else printed.read()
