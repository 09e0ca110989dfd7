"""Small files as people really have them. Each gives the right model, or exit status 2 and its cause."""

import json
import subprocess

import pytest
from helpers import BIN, ROOT

FOLDER = ROOT / "tests/end_to_end/cases"
CASES = json.loads((FOLDER / "cases.json").read_text())


def assert_as_shown(found, expected):
    """Equal when rounded as `expected` is."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert_as_shown(found[key], value)
    else:
        decimals = len(repr(expected).partition(".")[2])
        assert found == pytest.approx(expected, abs=0.51 * 10**-decimals)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_a_case_gives_its_result_or_its_refusal(case):
    done = subprocess.run([BIN / "lrpipe", *case["args"], "--json"], cwd=FOLDER, capture_output=True, text=True)
    if done.returncode == 0:
        assert_as_shown(json.loads(done.stdout), case["result"])
    else:
        assert done.returncode == 2, done.stderr
        assert [word for word in case["refusal_names"] if word not in done.stderr] == [], done.stderr
