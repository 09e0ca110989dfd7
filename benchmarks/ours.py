"""Parts of lrpipe, timed inside one process where the peer is too."""

import contextlib
import gc
import tempfile

import numpy as np
from inside import arrays, main, parquet_files, timed

import lrpipe


def _slopes(model):
    return list(model.coefficients.values())[1:]


def estimator(data):
    X, y = (array[:5_000_000] for array in arrays(data))
    return timed(lambda: lrpipe.LinearRegression().fit(X, y).coef_, 7)


def from_polars(data):
    import polars as pl

    frame = pl.read_parquet(parquet_files(data))
    return timed(lambda: _slopes(lrpipe.fit(frame, target="y")))


def lasso_path(data):
    return timed(lambda: _slopes(lrpipe.fit(data, target="y", alpha="auto", l1_ratio=1)))


def _planned(session):
    from lrpipe.workspace import listing, plan

    return plan.plan(session.before, listing.list_files(session), session.request)


@contextlib.contextmanager
def _stored(workspace, **options):
    """The training rows of a workspace, their problem, and the solver that the options ask for."""
    from lrpipe.data.stored import StoredDataset
    from lrpipe.fitting.problem import problem_of
    from lrpipe.fitting.train import resolve
    from lrpipe.workspace.session import open_session
    from lrpipe.workspace.window import merge_window

    with open_session(workspace, None, options) as session:
        dataset = StoredDataset(merge_window(session, _planned(session)).pool)
        problem = problem_of(dataset, session.settings.penalty)
        yield problem, dataset, resolve(problem, dataset, session.settings)[0]


def gradient(workspace):
    from lrpipe.fitting.solvers.objective import Objective

    with _stored(workspace) as (problem, dataset, solver):
        objective = Objective(problem, dataset, solver)
        shift = problem.basis.shift
        theta = np.r_[0.01 * shift[:-1].sum() - shift[-1], np.full(20, 0.01), -1]

        def once():
            found = objective.from_rows(problem.beta(theta))[1]
            return found[1:] + found[0] * shift[:-1]

        return timed(once)


def sgd_epoch(workspace):
    from lrpipe.fitting.solve import solve

    with _stored(workspace, solver="sgd", epochs=1) as arguments:
        return timed(lambda: solve(*arguments).linear.theta[1:-1])


def curves(workspace):
    from lrpipe.fitting.curves import learning_curve
    from lrpipe.options.groups import Settings

    with _stored(workspace) as (_, dataset, _):
        return timed(lambda: learning_curve(dataset, Settings()).cv_cost[-1])


def shuffle(data, folder):
    from lrpipe.workspace.ingest import ingest
    from lrpipe.workspace.session import open_session

    def once():
        with (
            tempfile.TemporaryDirectory(dir=folder) as workspace,
            open_session(workspace, [data], {"target": "y"}) as session,
        ):
            ingest(session, _planned(session))
            return session.seconds["ingest"]

    return {"seconds": min(once() for _ in range(3))}


def checks(workspace):
    """Ingest of a workspace's new files with the sketches and the check, and with neither. Nothing is committed."""
    from unittest import mock

    from lrpipe.workspace.folder import Workspace
    from lrpipe.workspace.ingest import ingest
    from lrpipe.workspace.quarantine import check_drops
    from lrpipe.workspace.session import open_session

    def once(checked):
        with (
            open_session(workspace, None, {}) as session,
            contextlib.nullcontext() if checked else mock.patch.object(Workspace, "sketch_url", lambda *drop: ""),
        ):
            stored = ingest(session, _planned(session))
            assert stored.arrivals and not (checked and check_drops(session, stored).manifest.waiting)
            session.workspace.sweep(session.before)
            return session.seconds["ingest"]

    plain, checked = np.min([[once(False), once(True)] for _ in range(7)], axis=0)
    return {"seconds": checked, "plain": plain}


def learn_one(data):
    X, y = (array[:100_000] for array in arrays(data))
    model = lrpipe.OnlineRegressor()
    pairs = [({f"x{j}": value for j, value in enumerate(row)}, target) for row, target in zip(X.tolist(), y.tolist())]
    return timed(lambda: any(model.learn_one(x, target) for x, target in pairs))


def on_workers(data, workers):
    from distributed import Client, LocalCluster

    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=int(workers), **options) as cluster, Client(cluster):
        lrpipe.fit(parquet_files(data)[:2], target="y")
        return timed(lambda: _slopes(lrpipe.fit(data, target="y")), 2)


def some_predictions(path):
    import polars as pl

    return {"answer": pl.read_parquet(path)["prediction"].gather_every(100_003).to_list()}


def prefect_overhead():
    """Importing Prefect, starting its server, and a flow of twelve tasks that do nothing."""

    gc.set_threshold(200_000, 50, 100)  # as the command does

    def once():
        from lrpipe_flows.embedded_server import prefect_api
        from lrpipe_flows.pipeline import step
        from prefect import flow

        with prefect_api():
            flow(lambda: [step("Nothing", lambda: None)() for _ in range(12)], name="empty")()

    return timed(once, 1)


if __name__ == "__main__":
    main(globals())
