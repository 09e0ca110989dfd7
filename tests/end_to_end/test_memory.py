"""The memory plan bounds the measured peak of a process, and is not so loose as to waste threads."""

import json
import subprocess
import sys

import numpy as np
import polars as pl
import pytest

MEASURED = """
import json, logging, sys, tempfile
import lrpipe
from lrpipe.compute.memory import MemoryPlan

logging.basicConfig(stream=sys.stdout, level=logging.INFO)
plans, create = [], MemoryPlan.__init__
MemoryPlan.__init__ = lambda plan, *arguments: plans.append(plan) or create(plan, *arguments)
options = json.loads(sys.argv[2])
if "workspace" in options:
    from lrpipe_flows import embedded_server, pipeline
    with tempfile.TemporaryDirectory() as options["workspace"], embedded_server.prefect_api():
        pipeline.train(sys.argv[1], **options)
else:
    lrpipe.fit(sys.argv[1], **options)
[peak] = [line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")]
print(json.dumps([plans[0].peak, 1024 * int(peak)]))
"""


def generated(rows, features, levels=0):
    random = np.random.default_rng(0)
    frame = pl.DataFrame(random.standard_normal((rows, features + 1), np.float32)).rename({"column_0": "y"})
    return frame.with_columns(g=pl.Series(random.integers(0, levels, rows)).cast(pl.String)) if levels else frame


SHAPES = {
    "long.parquet": ((2_000_000, 20), {}),
    "wide.parquet": ((20_000, 600), {}),
    "text.csv": ((500_000, 10, 50), {"errors": "robust"}),
    "levels.parquet": ((1_000_000, 3, 100_000), {"categorical": "g", "alpha": 0.01}),
    "shuffled.parquet": ((1_500_000, 20), {"solver": "sgd", "epochs": 1}),
    "workspace.parquet": ((3_000_000, 20), {"workspace": ""}),
    "levels in a workspace.parquet": ((500_000, 5, 300), {"workspace": ""}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.parametrize("name", SHAPES)
def test_the_plan_holds(name):
    shape, options = SHAPES[name]
    frame = generated(*shape)
    frame.write_csv(name) if name.endswith("csv") else frame.write_parquet(name, compression="uncompressed")
    command = [sys.executable, "-c", MEASURED, name, json.dumps({"target": "y", "threads": 2, **options})]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    if "Compiling" in done.stdout:  # the compiler's own memory comes once for each machine
        done = subprocess.run(command, capture_output=True, text=True, check=True)
    planned, measured = json.loads(done.stdout.splitlines()[-1])
    print(name, planned // 10**6, measured // 10**6)
    assert measured <= planned <= min(2 * measured, 10**9)
