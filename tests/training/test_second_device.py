"""No tensor is left on the CPU when training is elsewhere."""

import json
import subprocess
import sys

import pytest
from helpers import ROOT
from second_device import CASES

pytestmark = pytest.mark.slow


def test_a_second_device_trains_as_the_cpu_does_and_refuses_planted_mistakes():
    command = [sys.executable, ROOT / "tests/second_device.py"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    outcome = json.loads(done.stdout)
    assert list(outcome["trained"]) == CASES
    for case, (elsewhere, on_cpu) in outcome["trained"].items():
        assert elsewhere == pytest.approx(on_cpu, rel=1e-4), case
    assert [name for name, refused in outcome["refused"].items() if not refused] == ["a sound sum"]
