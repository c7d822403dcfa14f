import os
import subprocess
import sys
import textwrap

import pytest
import warmfuse


@pytest.fixture(autouse=True)
def reseed():
    warmfuse.manual_seed(0)


@pytest.fixture
def run_python():
    """Runs a script in a new interpreter, which must end well and say nothing on stderr, and returns its output."""

    def run(script, *, options=("-X", "dev"), **environment):
        command = [sys.executable, *options, "-c", textwrap.dedent(script)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=120, env=os.environ | environment)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run
