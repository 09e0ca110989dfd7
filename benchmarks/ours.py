"""Parts of lrpipe, timed inside one process where the peer is too."""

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


def _on_workspace(workspace, options, use):
    from lrpipe.fitting.solvers.objective import Objective
    from lrpipe.workspace.learn import training_of
    from lrpipe.workspace.update import updating

    with updating(workspace, None, options) as update:
        training = training_of(update)
        problem = training.problem(update.settings)
        return use(update, training, Objective(problem, training.rows, 0.0, update.settings))


def gradient(workspace):
    def measure(update, training, objective):
        problem = objective.problem
        theta = np.r_[0.01 * problem.basis.shift[:-1].sum() - problem.basis.shift[-1], np.full(20, 0.01), -1]

        def once():
            found = objective.from_rows(problem.beta(theta))[1]
            return found[1:] + found[0] * problem.basis.shift[:-1]

        return timed(once)

    return _on_workspace(workspace, {}, measure)


def sgd_epoch(workspace):
    from lrpipe.fitting.solvers.stochastic import descend_stochastic

    def measure(update, training, objective):
        return timed(lambda: descend_stochastic(objective, objective.start(None), None, "sgd").linear.theta[1:-1])

    return _on_workspace(workspace, {"solver": "sgd", "epochs": 1}, measure)


def curves(workspace):
    from lrpipe.fitting.curves import learning_curve

    def measure(update, training, objective):
        return timed(
            lambda: learning_curve(update.pool, objective.problem, training.folds, 0, update.settings).cv_cost[-1]
        )

    return _on_workspace(workspace, {}, measure)


def shuffle(data, folder):
    from lrpipe.workspace import ingest, plan
    from lrpipe.workspace.update import updating

    def once():
        with (
            tempfile.TemporaryDirectory(dir=folder) as workspace,
            updating(workspace, [data], {"target": "y"}) as update,
        ):
            ingest.take_in(update, plan.discover(update, True), True)
            return update.seconds["ingest"]

    return {"seconds": min(once() for _ in range(3))}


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
    """Importing Prefect, starting its server, and a flow of nine tasks that do nothing."""
    gc.disable()  # as the command does

    def once():
        from lrpipe_flows.server import prefect_api
        from lrpipe_flows.tasks import stage
        from prefect import flow

        with prefect_api():
            flow(lambda: [stage("Nothing", int) for _ in range(9)], name="empty")()

    return timed(once, 1)


if __name__ == "__main__":
    main(globals())
