import os
import shutil
import subprocess
import sys
import tempfile

# Set before Prefect or botocore is imported: no telemetry, no user profile, no metadata look-ups.
for name in [name for name in os.environ if name.startswith(("PREFECT_", "AWS_", "DASK_"))]:
    del os.environ[name]
_home = tempfile.TemporaryDirectory(prefix="lrpipe-tests-")
os.environ.update(
    PREFECT_HOME=_home.name,
    PREFECT_SERVER_ANALYTICS_ENABLED="false",
    PREFECT_SERVER_EPHEMERAL_ENABLED="false",
    PREFECT_SERVER_EPHEMERAL_STARTUP_TIMEOUT_SECONDS="120",
    DO_NOT_TRACK="1",
    OPENBLAS_NUM_THREADS="1",  # the tests run side by side, and idle BLAS threads spin
    AWS_ACCESS_KEY_ID="test-key",
    AWS_SECRET_ACCESS_KEY="test-secret-never-logged",
    AWS_DEFAULT_REGION="us-east-1",
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ENDPOINT_URL="http://127.0.0.1:9",
    COLUMNS="110",
    LINES="40",
)

import gc  # noqa: E402
import logging  # noqa: E402
from pathlib import Path  # noqa: E402

import pytest  # noqa: E402
from hypothesis import settings  # noqa: E402

gc.set_threshold(200_000, 50, 100)  # imports and the compiler make many objects and little garbage
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "lrpipe")


@pytest.fixture(scope="session")
def reference():
    """Public data sets that the project does not ship."""
    if "LRPIPE_REFERENCE_DATA" not in os.environ:
        pytest.skip("LRPIPE_REFERENCE_DATA is not set")
    return _REFERENCE


_REFERENCE = Path(os.environ.get("LRPIPE_REFERENCE_DATA", "")).absolute()


@pytest.fixture(scope="session")
def flights():
    from lrpipe_flows.demo import read_flights

    return read_flights()


@pytest.fixture
def small_chunks(monkeypatch):
    """Sizes so small that a few thousand rows take every out-of-core path."""
    monkeypatch.setattr("lrpipe.data.store.CHUNK_BYTES", 4096)
    monkeypatch.setattr("lrpipe.data.shuffle.RUN_BYTES", 8192)
    monkeypatch.setattr("lrpipe.readers.text.slabs.SLAB_BYTES", 20_000)
    monkeypatch.setattr("lrpipe.readers.text.slabs.HEAD_BYTES", 5000)
    monkeypatch.setattr("lrpipe.readers.text.slabs.TAIL_BYTES", 1000)
    monkeypatch.setattr("lrpipe.data.source.block_rows", lambda columns: 400)
    monkeypatch.setattr("lrpipe.fitting.solvers.epochs.block_rows", lambda columns: 300)
    monkeypatch.setattr("lrpipe.data.dask_arrays.JOINED_CELLS", 3000)


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    """Built from a copy of the sources, so that nothing stale gets in and nothing is left behind."""
    source, root = tmp_path_factory.mktemp("source"), Path(__file__).parent.parent
    for name in ("lrpipe", "flows"):
        shutil.copytree(root / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(root / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True, capture_output=True
    )
    return next((source / "dist").iterdir())


@pytest.fixture
def small_pilot(monkeypatch):
    """Thousands of rows then take the passes and the screening that millions do."""
    monkeypatch.setattr("lrpipe.data.dataset.PILOT_ROWS", 5000)
    monkeypatch.setattr("lrpipe.fitting.losses.search.KEPT_ROWS", 1500)
    monkeypatch.setattr("lrpipe.fitting.losses.search.KEPT_ROWS_PER_TERM", 100)
