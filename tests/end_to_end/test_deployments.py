"""Against real Prefect servers, runners and workers."""

import contextlib
import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import time
from pathlib import Path

import httpx
import pandas as pd
import pytest
from helpers import BIN, ROOT, cli_json, free_port, listening, run, started, table, wait_for, write

from lrpipe.workspace.folder import Workspace


def live():
    return Workspace("ws").read().live


def test_serve_retrains_on_arrival_and_on_schedule_behind_a_password():
    write(table(), "data/1.csv"), run(target="y")
    home, port = Path("home").absolute(), free_port()
    soon = f"* * * * * {int(time.time() + 22) % 60}"  # every minute, at a second just after the server is up
    command = [BIN / "lrpipe", "serve", "ws", "--watch", "--cron", soon, "--port", port]
    with started(*command, env={"PREFECT_HOME": str(home)}, stdout=subprocess.PIPE, text=True) as process:
        assert any("Serving" in line for line in process.stdout)
        password = home / "lrpipe/password"
        api = httpx.Client(
            base_url=f"http://127.0.0.1:{port}/api",
            auth=tuple(password.read_text().split(":")),
            trust_env=False,
            timeout=60,
        )
        assert password.stat().st_mode & 0o077 == 0
        stranger = api.post("/flow_runs/filter", auth=None, headers={"Origin": "http://elsewhere.example"})
        assert (stranger.status_code, stranger.headers.get("access-control-allow-origin")) == (401, None)
        assert "<html" in httpx.get(f"http://127.0.0.1:{port}/", follow_redirects=True, trust_env=False).text

        shutil.copy(write(table(seed=1), "staged.csv"), "data/2.csv")
        wait_for(lambda: live() == 2)

        deployments = {each["id"]: each["name"].rsplit("-", 1)[1] for each in api.post("/deployments/filter").json()}
        completed = {"flow_runs": {"state": {"type": {"any_": ["COMPLETED"]}}}}
        wait_for(
            lambda: len({each["deployment_id"] for each in api.post("/flow_runs/filter", json=completed).json()}) == 2
        )
        assert set(deployments.values()) == {"schedule", "arrival"}
        process.send_signal(signal.SIGTERM)
        process.wait()
        assert not listening(port)


def test_a_burst_of_files_queues_no_idle_runs_and_old_runs_leave_the_database():
    write(table(), "data/0.csv"), run(target="y")
    home, port = Path("home").absolute(), free_port()
    env = {"PREFECT_HOME": str(home), "PREFECT_SERVER_SERVICES_DB_VACUUM_LOOP_SECONDS": "2"}
    with started(BIN / "lrpipe", "serve", "ws", "--port", port, env=env, stdout=subprocess.PIPE, text=True) as process:
        assert any("Serving" in line for line in process.stdout)
        password = tuple((home / "lrpipe/password").read_text().split(":"))
        api = httpx.Client(base_url=f"http://127.0.0.1:{port}/api", auth=password, trust_env=False, timeout=60)
        for i in range(1, 21):
            write(table(seed=i), f"data/{i}.csv")
            time.sleep(0.5)
        wait_for(lambda: len(Workspace("ws").read().accepted) == 21)
        running = {"flow_runs": {"state": {"type": {"any_": ["SCHEDULED", "PENDING", "RUNNING"]}}}}
        wait_for(lambda: not api.post("/flow_runs/count", json=running).json())
        versions = live() - 1
        assert versions <= api.post("/flow_runs/count").json() <= versions + 1

        with contextlib.closing(sqlite3.connect(next(home.glob("lrpipe/*.db")), timeout=60)) as database, database:
            database.execute("UPDATE flow_run SET end_time = datetime('now', '-31 days')")
        wait_for(lambda: not api.post("/flow_runs/count").json() and not api.post("/artifacts/count").json())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    port, home = free_port(), tmp_path_factory.mktemp("prefect")
    env = {
        "PREFECT_HOME": str(home),
        "PREFECT_API_URL": f"http://127.0.0.1:{port}/api",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    with started(BIN / "prefect", "server", "start", "--host", "127.0.0.1", "--port", port, env=env):
        wait_for(lambda: listening(port))
        yield httpx.Client(base_url=env["PREFECT_API_URL"], trust_env=False, timeout=60), env


def test_a_configured_server_sees_tasks_artifacts_states_and_events(server):
    api, env = server
    write(table(), "data/1.csv"), Path("data/2.csv").write_text("a,b,g,y\n1,x,east,2\n")
    result = cli_json("run", "data", "--workspace", "ws", "--target", "y", env=env, status=3)
    assert api.get(f"/flow_runs/{result['flow_run_id']}").json()["state_name"] == "Quarantined"
    only = {"flow_runs": {"id": {"any_": [result["flow_run_id"]]}}}
    expected = {"Ingest and shuffle", "Learning curves", "Train", "Evaluate", "Gate", "Publish"}
    wait_for(lambda: expected <= {task["name"] for task in api.post("/task_runs/filter", json=only).json()})
    assert {artifact["type"] for artifact in api.post("/artifacts/filter", json=only).json()} == {"markdown", "table"}
    named = {"filter": {"event": {"name": ["lrpipe.drop.quarantined"]}}}
    assert wait_for(lambda: api.post("/events/filter", json=named).json()["events"])[0]["payload"]["drop"] == "2.csv"


def test_task_inputs_join_the_steps_from_shuffle_to_publish(server):
    api, env = server
    write(table(), "data/1.csv")
    result = cli_json("run", "data", "--workspace", "ws", "--target", "y", env=env)
    only = {"flow_runs": {"id": {"any_": [result["flow_run_id"]]}}}
    expected = {
        "Update the workspace": set(),
        "Find new files": set(),
        "Plan": {"Find new files"},
        "Ingest and shuffle": {"Plan"},
        "Check new drops": {"Ingest and shuffle"},
        "Merge moments": {"Check new drops"},
        "Learning curves": {"Merge moments"},
        "Train": {"Merge moments", "Learning curves"},
        "Evaluate": {"Merge moments", "Train"},
        "Gate": {"Merge moments", "Evaluate"},
        "Report": {"Gate"},
        "Publish": {"Merge moments", "Gate", "Report"},
    }
    wait_for(lambda: api.post("/task_runs/count", json=only).json() == len(expected))
    tasks = api.post("/task_runs/filter", json=only).json()
    names = {task["id"]: task["name"] for task in tasks}

    def upstream(task):
        arguments = [inputs for name, inputs in task["task_inputs"].items() if name != "__parents__"]
        return {names[each["id"]] for inputs in arguments for each in inputs}

    assert {task["name"]: upstream(task) for task in tasks} == expected
    drawn = api.get(f"/flow_runs/{result['flow_run_id']}/graph-v2").json()["nodes"]
    parents = {names[key]: {names[each["id"]] for each in node["parents"]} for key, node in drawn}
    assert parents["Train"] == expected["Train"]


def test_prefect_yaml_runs_on_a_process_worker_from_the_wheel(server, wheel):
    api, env = server
    write(table(), "data/1.csv"), run(target="y"), write(table(seed=1), "data/2.csv")
    subprocess.run([sys.executable, "-m", "zipfile", "-e", wheel, "installed"], check=True)
    env = env | {"PYTHONPATH": os.path.abspath("installed"), "LRPIPE_WORKSPACE": os.path.abspath("ws")}
    env |= {"PREFECT_WORKER_QUERY_SECONDS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    with started(BIN / "prefect", "worker", "start", "--pool", "lrpipe", "--type", "process", env=env):
        wait_for(lambda: api.get("/work_pools/lrpipe").is_success)
        deploy = [BIN / "prefect", "--no-prompt", "deploy", "--all", "--prefect-file", ROOT / "deploy/prefect.yaml"]
        subprocess.run(deploy, env=os.environ | env, check=True, capture_output=True)
        event = {"event": "lrpipe.files.arrived", "id": "8f0e2c1a-0000-4000-8000-000000000001"}
        event["resource"] = {"prefect.resource.id": "uploader", "prefect.resource.name": os.path.abspath("ws")}
        api.post("/events", json=[event | {"occurred": pd.Timestamp.now("UTC").isoformat()}]).raise_for_status()
        parameters = {"data": os.path.abspath("data"), "out": os.path.abspath("out.parquet")}
        score = api.get("/deployments/name/score/batch").json()["id"]
        wait_for(lambda: api.post(f"/deployments/{score}/create_flow_run", json={"parameters": parameters}).is_success)
        wait_for(lambda: live() == 2 and Path("out.parquet").exists())
        running = {"flow_runs": {"state": {"type": {"any_": ["PENDING", "RUNNING"]}}}}
        wait_for(lambda: not api.post("/flow_runs/count", json=running).json())  # or they would outlive the worker
    assert len(pd.read_parquet("out.parquet")) == 1200
