"""With real `dask scheduler` and `dask worker` processes and a real S3 server, all on loopback."""

import contextlib
import io
import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import distributed
import numpy as np
import pandas as pd
import pytest
import s3fs
from helpers import BIN, ROOT, cli, cli_json, free_port, listening, retrain, run, started, table, wait_for, write
from msgspec.structs import replace

import lrpipe
from lrpipe.errors import LrpipeError, is_transient
from lrpipe.workspace import admin, listing
from lrpipe.workspace.folder import Workspace

pytestmark = pytest.mark.xdist_group("cluster")
WEED = shutil.which("weed")
LOOPBACK = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


class ObjectStore:
    """SeaweedFS if it is installed, else moto's server, which keeps nothing over a restart."""

    def __init__(self, folder):
        self.folder, self.stack = folder, contextlib.ExitStack()
        self.ports = [free_port() for _ in range(8)]
        self.endpoint = f"http://127.0.0.1:{self.ports[0]}"

    def start(self):
        command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", self.ports[0]]
        if WEED:
            flags = [f"-{part}.port{kind}" for part in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
            command = [WEED, "server", "-s3", f"-dir={self.folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
            command += ["-master.telemetry=false", "-master.raftHashicorp", "-s3.port.iceberg=0", "-volume.max=100"]
            command += ["-master.volumeSizeLimitMB=64", *(f"{flag}={port}" for flag, port in zip(flags, self.ports))]
        self.stack.enter_context(started(*command, cwd=self.folder))
        wait_for(lambda: listening(self.ports[0]))


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = ObjectStore(tmp_path_factory.mktemp("s3"))
    with store.stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_ENDPOINT_URL", store.endpoint)
        store.start()
        store.fs = s3fs.S3FileSystem(use_listings_cache=False)
        store.fs.mkdir("bucket")
        yield store


def worker(address, **options):
    return started(BIN / "dask", "worker", address, "--nthreads", 1, "--no-nanny", *LOOPBACK, **options)


@pytest.fixture(scope="module")
def cluster(store):
    address = f"tcp://127.0.0.1:{(port := free_port())}"
    scheduler = started(BIN / "dask", "scheduler", "--port", port, *LOOPBACK)
    with (
        scheduler,
        worker(address),
        worker(address),
        distributed.Client(address, set_as_default=False, timeout=60) as client,
    ):
        client.wait_for_workers(2)
        yield client


def upload(store, frame, name):
    store.fs.put_file(write(frame, name), f"bucket/{name}")


def same_bits(a, b):
    return (a["model"]["coefficients"], a["test"], a["learning_curve"]) == (
        b["model"]["coefficients"],
        b["test"],
        b["learning_curve"],
    )


def executed(client):
    return np.array(list(client.run(lambda dask_worker: dask_worker.state.executed_count).values()))


@pytest.mark.parametrize("solver", ["exact", "batch"])
def test_a_cluster_on_s3_gives_the_bits_of_local_threads(store, cluster, solver):
    data, workspace, address = f"s3://bucket/{solver}", f"s3://bucket/ws-{solver}", cluster.scheduler.address
    for i in range(2):
        upload(store, table(300_000, i), f"{solver}/{i}.parquet")
    before = executed(cluster)
    assert same_bits(
        run(data, workspace, target="y", solver=solver, scheduler=address), run(solver, target="y", solver=solver)
    )
    assert (executed(cluster) > before).all()
    upload(store, table(5000, 2), f"{solver}/2.parquet")
    assert same_bits(retrain(workspace), retrain())
    lrpipe.load(workspace).predict_to(data, "s3://bucket/out.parquet", scheduler=address)
    found = pd.read_parquet(io.BytesIO(store.fs.cat("bucket/out.parquet"))).prediction
    np.testing.assert_array_equal(found, lrpipe.load("ws").predict(solver))
    assert admin.verify(Workspace(workspace))["rows"] == 605_000


@pytest.mark.parametrize(
    "options",
    [
        {"formula": "I(y > 0) ~ s(a) + poly(b, 2) + g", "family": "binomial"},
        {"target": "y", "loss": "quantile"},
        {"formula": "y ~ a | g + bin", "derive": "bin = round(100 * b)", "cluster": "g,bin"},
    ],
    ids=str,
)
def test_other_models_give_the_same_bits_on_a_cluster(cluster, options):
    for i in range(2):
        write(table(170_000, i, noise=5).assign(month=i), f"data/{i}.parquet")
    data, workspace, address = os.path.abspath("data"), os.path.abspath("there"), cluster.scheduler.address
    there, here = run(data, workspace, scheduler=address, **options), run(data, **options)
    assert same_bits(there, here) and there["backtest"] == here["backtest"]
    options = options | {"cluster": None}
    backtests = (lrpipe.backtest(data, time="month", scheduler=each, **options) for each in (address, None))
    assert next(backtests).to_dict() == next(backtests).to_dict()


def test_a_failed_prediction_leaves_no_upload_behind(store):
    with pytest.raises(lrpipe.InputError, match="line 601"):
        bad = write(table().assign(a=[*[1] * 599, "x"]), "bad.csv")
        lrpipe.fit(table(), target="y").predict_to(bad, "s3://bucket/failed.csv")
    assert not store.fs.list_multipart_uploads("bucket")
    assert not [name for name in store.fs.find("bucket") if "failed" in name and not name.endswith("/")]


def test_the_command_uses_the_cluster_and_stores_no_secret(store, cluster):
    store.fs.pipe("bucket/text/a.csv", table().to_csv(index=False).encode())
    arguments = ["s3://bucket/text/*.csv", "--workspace", "s3://bucket/ws-text", "--target", "y", "--solver", "sgd"]
    done = cli(
        "run", *arguments, "--scheduler", cluster.scheduler.address, env={"PREFECT_HOME": os.path.abspath("home")}
    )
    assert "averages the models" in done.stderr
    assert cli_json("evaluate", "s3://bucket/ws-text", "s3://bucket/text")["rmse"] == pytest.approx(1, abs=0.1)
    kept = [
        *store.fs.cat("bucket/ws-text", recursive=True, on_error="omit").values(),
        (done.stdout + done.stderr).encode(),
    ]
    kept += [path.read_bytes() for path in Path("home").rglob("*") if path.is_file()]
    assert not any(os.environ["AWS_SECRET_ACCESS_KEY"].encode() in content for content in kept)


def test_an_active_client_is_used_and_averaged_sgd_converges(cluster):
    path, before = os.path.abspath(write(table(900_000), "rows.parquet")), executed(cluster)
    with distributed.Client(cluster.scheduler.address):
        assert lrpipe.fit(path, target="y", solver="sgd").fitted.descent.excess_cost < 1e-3
    assert (executed(cluster) > before).all()


@pytest.mark.parametrize("during", ["ws/scratch", "ws/cache/checkpoint.msgpack"], ids=["shuffle", "training"])
def test_a_killed_worker_changes_nothing(cluster, during, monkeypatch):
    monkeypatch.setattr("lrpipe.workspace.cache.CHECKPOINT_SECONDS", 0)
    for i in range(4):
        write(table(250_000, i), f"data/{i}.parquet")
    table(2_100_000).to_parquet("data/large.parquet")
    options, address = {"target": "y", "solver": "batch", "learning_rate": 0.5, "epochs": 12}, cluster.scheduler.address
    with worker(address) as victim, ThreadPoolExecutor() as pool:
        cluster.wait_for_workers(3)
        running = pool.submit(run, scheduler=address, **options)
        wait_for(lambda: os.path.exists(during) or running.done())
        victim.kill()
        assert not running.done()
        result = running.result()
    assert same_bits(result, run(workspace="local", **options))


def test_two_writers_cannot_both_commit(store):
    upload(store, table(), "race/1.parquet"), run("s3://bucket/race", "s3://bucket/ws-race", target="y")
    first, second = Workspace("s3://bucket/ws-race"), Workspace("s3://bucket/ws-race")
    ours = replace(first.read(), data=["first"])
    theirs = replace(second.read(), data=["second"])
    first.commit(ours)
    with pytest.raises(LrpipeError, match="Another writer"):
        second.commit(theirs)
    assert second.read().data == ["first"]


def test_a_first_run_that_fails_leaves_the_workspace_of_another(store, monkeypatch):
    upload(store, table(), "both/1.parquet")
    list_files = listing.list_files

    def overtaken(session):
        monkeypatch.setattr(listing, "list_files", list_files)
        run("s3://bucket/both", "s3://bucket/ws-both", target="y")
        return list_files(session)

    monkeypatch.setattr(listing, "list_files", overtaken)
    with pytest.raises(lrpipe.InputError, match='no column "why"'):
        run("s3://bucket/both", "s3://bucket/ws-both", target="why")
    assert admin.verify(Workspace("s3://bucket/ws-both")) == {"drops": 1, "rows": 600, "versions": 1}


def test_repeats_rollback_and_prune_on_s3(store):
    workspace = "s3://bucket/ws-pruned"
    for i in range(3):
        upload(store, table(seed=i), f"pruned/{i}.parquet")
        run("s3://bucket/pruned", workspace, target="y", window=1)
    upload(store, table(seed=1)[::-1], "pruned/again.csv")
    assert retrain(workspace)["drops"]["skipped"] == ["again.csv"]
    assert admin.rollback(Workspace(workspace), None)["set_aside"] == ["2.parquet"]
    assert admin.prune(Workspace(workspace), 1) == {"versions": [1], "drops": ["0.parquet"], "rows": 600}
    for folder in ("drops", "versions"):
        assert len({name.split("/")[3] for name in store.fs.find(f"{workspace}/{folder}") if name[-1] != "/"}) == 2


@pytest.mark.skipif(not WEED, reason="needs SeaweedFS, which keeps its data over a restart")
def test_a_storage_restart_is_survived_or_resumed(store, monkeypatch):
    from lrpipe.data.drop import StoredDrop

    for i in range(3):
        upload(store, table(seed=i), f"outage/{i}.parquet")
    seal, stopped = StoredDrop.seal, threading.Event()

    def stopping(drop, *arguments):
        seal(drop, *arguments)
        if not stopped.is_set():
            stopped.set(), store.stack.close(), threading.Timer(1, store.start).start()

    monkeypatch.setattr(StoredDrop, "seal", stopping)

    def attempt():
        try:
            return run("s3://bucket/outage", "s3://bucket/ws-outage", target="y", threads=1)
        except Exception as error:
            assert is_transient(error), repr(error)

    assert same_bits(wait_for(attempt), run("outage", target="y"))
    assert admin.verify(Workspace("s3://bucket/ws-outage"))["drops"] == 3


def test_an_unreachable_scheduler_is_named(monkeypatch):
    monkeypatch.setattr("lrpipe.compute.cluster.CONNECT_SECONDS", 0.5)
    with pytest.raises(lrpipe.InputError, match="Cannot reach a Dask scheduler at tcp://127.0.0.1"):
        lrpipe.fit(table(), target="y", scheduler=f"tcp://127.0.0.1:{free_port()}")


@pytest.mark.parametrize(
    ("package", "message"),
    [("raise ImportError", "does not have lrpipe"), ("__version__ = '0.0.1'", "has lrpipe 0.0.1")],
)
def test_a_worker_with_the_wrong_install_is_named(cluster, package, message):
    Path("lrpipe.py").write_text(package)
    with worker(cluster.scheduler.address, env={"PYTHONPATH": os.getcwd()}):
        cluster.wait_for_workers(3)
        with pytest.raises(lrpipe.InputError, match=f"The worker at tcp://127.0.0.1:\\d+ {message}"):
            lrpipe.fit(table(), target="y", scheduler=cluster.scheduler.address)
    wait_for(lambda: len(cluster.nthreads()) == 2)


def test_a_path_that_workers_cannot_see_is_named(cluster):
    table().to_parquet("memory://only-here/rows.parquet")
    assert lrpipe.fit("memory://only-here", target="y").fitted.rows == 600
    with pytest.raises(lrpipe.InputError, match="cannot see memory://only-here/rows.parquet"):
        lrpipe.fit("memory://only-here", target="y", scheduler=cluster.scheduler.address)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_the_tls_settings_in_deploy_work():
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=127.0.0.1 -keyout host.key -out host.pem"
    subprocess.run(request.split(), check=True, capture_output=True), shutil.copy("host.pem", "ca.pem")
    Path("tls.yaml").write_text((ROOT / "deploy/dask-tls.yaml").read_text().replace("/etc/lrpipe/tls", os.getcwd()))
    env, address = {"DASK_CONFIG": os.path.abspath("tls.yaml")}, f"tls://127.0.0.1:{(port := free_port())}"
    with started(BIN / "dask", "scheduler", "--port", port, *LOOPBACK, env=env), worker(address, env=env):
        wait_for(lambda: listening(port))
        assert cli_json("fit", write(table(), "a.csv"), "--target", "y", "--scheduler", address, env=env)["rows"] == 600
