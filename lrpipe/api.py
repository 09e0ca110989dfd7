"""The Python interface: fit, load, and what a model can do."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec
import polars as pl
from msgspec.structs import replace

from lrpipe.arrays import Array
from lrpipe.compute import progress, storage
from lrpipe.compute.engine import Engine, Serial, start_engine
from lrpipe.compute.permissions import mode_for
from lrpipe.design.design import Design
from lrpipe.design.encoder import Tally
from lrpipe.errors import InputError, counted
from lrpipe.fitting.scores import evaluate_data
from lrpipe.linalg.block import Block
from lrpipe.model import effects, hypotheses
from lrpipe.model.fitted import MODEL_FORMAT, MODEL_VERSION, Fitted, decode_stored, encode_stored, format_of
from lrpipe.model.output import listed_effects, note_bad_rows, refuse_overwrite, urls_of, write_predictions
from lrpipe.model.predict import Predicting, Remarks
from lrpipe.model.sql import to_sql
from lrpipe.model.sums import Scores
from lrpipe.online.learner import ONLINE_FORMAT, Learner
from lrpipe.options.groups import BACKTEST_ONLY, GROUP_OF, READING, RESOURCES, RUN_ONLY, Reading, Settings, flag
from lrpipe.options.parsing import given_options, make_settings
from lrpipe.readers.origins import origins_of
from lrpipe.readers.parts import task_bytes_of
from lrpipe.readers.types.filters import with_filter
from lrpipe.readers.types.planner import with_notation
from lrpipe.report.coefficients import coefficient_rows
from lrpipe.report.facts import convergence
from lrpipe.report.terminal import model_summary
from lrpipe.workspace.folder import MODEL, Workspace

if TYPE_CHECKING:
    import dask.array

Path = str | os.PathLike[str]
R = TypeVar("R")

_IN_NOTATION = ("decimal", "date_order", "skip_lines")


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """A fitted linear model.

    Methods that take `data` accept a file, folder, glob or URL, a list of those, or a pandas, Polars
    or Arrow table. Their `options` are those for reading files, and memory, threads and scheduler.
    Those that predict also take scale="link", for the linear predictor of a family, or scale="original",
    for the expected value of a transformed target in its own units.
    """

    fitted: Fitted
    seconds: dict[str, float] = field(default_factory=dict)
    sources: Sequence[str] = ()  # the files that it came from. What it saves is no more readable than they are

    @property
    def coefficients(self) -> dict[str, float]:
        return self.fitted.coefficients

    @property
    def std_errors(self) -> dict[str, float | None] | None:
        return self.fitted.std_errors

    def to_dict(self) -> dict[str, Any]:
        """What `lrpipe fit --json` prints."""
        return dict(msgspec.to_builtins(self.fitted.overview()), seconds=self.seconds)

    def table(self, level: float = 0.95) -> pl.DataFrame:
        """Each term's estimate, standard error, t, p and confidence interval."""
        numeric = dict.fromkeys(("estimate", "std_error", "t", "p", "lower", "upper"), pl.Float64)
        rows = [vars(row) for row in coefficient_rows(self.fitted, level=level)]
        return pl.DataFrame(rows, schema={"term": pl.String, **numeric, "aliased": pl.Boolean})

    def covariance(self) -> pl.DataFrame:
        """Of the coefficients: a column `term`, and one for each term. Null for a term without a standard error."""
        names = list(self.coefficients)
        matrix = pl.DataFrame(dict(zip(names, hypotheses.covariance(self.fitted))), nan_to_null=True)
        return matrix.insert_column(0, pl.Series("term" if "term" not in names else "(term)", names, pl.String))

    def test(self, *hypothesis: str | Sequence[str]) -> hypotheses.Test:
        """The Wald test that linear equations such as "a = b" all hold, or that a named feature has no effect."""
        texts = [text for each in hypothesis for text in ([each] if isinstance(each, str) else each)]
        return hypotheses.wald_test(self.fitted, texts)

    def anova(self) -> pl.DataFrame:
        """The Wald test of each term of the formula, of type II: `term`, `df`, `statistic` and `p`."""
        rows = [(test.hypothesis, test.df, test.statistic, test.p) for test in hypotheses.anova(self.fitted)]
        schema = {"term": pl.String, "df": pl.Float64, "statistic": pl.Float64, "p": pl.Float64}
        return pl.DataFrame(rows, schema, orient="row")

    def effect(
        self,
        feature: str,
        values: Sequence[Any] | None = None,
        at: Mapping[str, Any] | None = None,
        level: float = 0.95,
        scale: str | None = None,
    ) -> pl.DataFrame:
        """The prediction in the target's units along one feature: that feature, `prediction`, `lower` and `upper`.

        Unless `at` gives them values, other numbers are at their means and categories at their commonest levels.
        """
        return effects.effect(self.fitted, feature, values, at or {}, level, scale)

    def fixed_effects(self) -> pl.DataFrame:
        """The absorbed effects: `effect`, `level`, `estimate` and `rows`."""
        return listed_effects(self.fitted)

    def summary(self) -> str:
        """R's summary table, with every term."""
        return _Text(model_summary(self.fitted, whole=True))

    def __repr__(self) -> str:
        return model_summary(self.fitted)

    def _repr_html_(self) -> str:
        from lrpipe.report.page import model_table

        return model_table(self.fitted)

    def _settings(self, options: dict[str, Any]) -> Settings:
        """Files are read as in training, unless the options say otherwise. Bad rows are never skipped unasked."""
        given = given_options(options)
        for name in given.keys() & GROUP_OF.keys() - {*READING, *RESOURCES}:
            raise InputError(f"{flag(name)} is an option of training. It cannot change a fitted model.")
        # These are in the model's notation, which gives way to a file that plainly has another.
        not_inherited = (*_IN_NOTATION, "date_format") if "date_order" in given else _IN_NOTATION
        inherited = {
            name: value for name, value in self.fitted.settings.options(not_inherited).items() if name in READING
        }
        return make_settings(inherited | {"bad_rows": "error"} | given)

    def _on(
        self, data: Any, options: dict[str, Any], use: Callable[[Fitted, list[Any], Reading, Engine], R], distinct: bool
    ) -> R:
        """The result of `use`, given the model with the notation that these files are to be read in."""
        settings = self._settings(options)
        trained = self.fitted.settings.reading
        notation = self.fitted.design.notation.under(trained.decimal, trained.date_order)
        noted = replace(self.fitted.design, notation=notation)
        with start_engine(settings.resources, solving=False) as engine:
            origins = origins_of(data, engine, distinct)

            def under(design: Design) -> R:
                fitted = self.fitted if design == self.fitted.design else replace(self.fitted, design=design)
                return use(fitted, origins, settings.reading, engine)

            return with_notation(origins, noted, settings.reading, engine, under)

    def _predictions(
        self, data: Any, interval: float | None, options: dict[str, Any], residuals: bool = False
    ) -> pl.DataFrame:
        scale = options.pop("scale", None)
        predicting = Predicting(self.fitted, interval, scale, residuals)

        def predict(fitted: Fitted, origins: list[Any], reading: Reading, engine: Engine) -> pl.DataFrame:
            parts = Predicting(fitted, interval, residuals=residuals).parts(origins, reading, (), engine)
            results = engine.map(predicting.collect, parts, task_bytes_of(parts))
            self._remark(predicting, Remarks.sum([remarks for _, remarks in results]), origins)
            return pl.concat([predicting.empty(()), *(frame for frames, _ in results for frame in frames)])

        return self._on(data, options, predict, distinct=False)

    def _remark(self, predicting: Predicting, remarks: Remarks, origins: list[Any]) -> None:
        predicting.remark()
        note_bad_rows(remarks.tally, origins)
        for line in remarks.lines():
            progress.note(line)

    def predict(self, data: Any, **options: Any) -> Array:
        """One prediction for each row, in order; NaN for a row that cannot have one."""
        return self._predictions(data, None, options)["prediction"].to_numpy(writable=True)

    def predict_interval(self, data: Any, level: float = 0.95, **options: Any) -> pl.DataFrame:
        """Columns `prediction`, `lower` and `upper`."""
        return self._predictions(data, level, options)

    def residuals(self, data: Any, **options: Any) -> Array:
        """The target less its prediction for each row, in order; NaN for a row that lacks either."""
        return self._predictions(data, None, options, residuals=True)["residual"].to_numpy(writable=True)

    def predict_to(
        self, data: Any, out: Path, keep: Sequence[str] = (), interval: float | None = None, **options: Any
    ) -> dict[str, Any]:
        """Stream predictions to a CSV or Parquet file, with the columns in `keep`. Returns counts of rows."""
        url = storage.absolute(out)
        scale = options.pop("scale", None)
        residuals = bool(options.pop("residuals", False))

        def write(fitted: Fitted, origins: list[Any], reading: Reading, engine: Engine) -> Remarks:
            predicting = Predicting(fitted, interval, scale, residuals)
            remarks = write_predictions(predicting, origins, reading, keep, url, engine, self.sources)
            self._remark(predicting, remarks, origins)
            return remarks

        remarks = self._on(data, options, write, distinct=False)
        return {
            "rows": remarks.rows,
            "unseen_level_rows": remarks.tally.unseen,
            "imputed_rows": remarks.tally.imputed_rows,
            "far_outside_rows": remarks.far_rows,
            "rows_without_prediction": remarks.tally.dropped.total(),
            "target": self.fitted.design.target.name,
            "out": url,
        }

    def evaluate(self, data: Any, where: str | None = None, **options: Any) -> Scores:
        """Rows, RMSE, MAE and R² on labelled data, after the model's own filter or else after `where`."""

        def score(fitted: Fitted, origins: list[Any], reading: Reading, engine: Engine) -> tuple[Scores, Tally]:
            if where is not None:
                settings = self._settings(options)
                filtered = with_filter(fitted.design, fitted.settings.columns, where, origins, settings, engine)
                fitted = replace(fitted, design=filtered)
            scores, tally = evaluate_data(fitted, origins, reading, engine)
            note_bad_rows(tally, origins)
            return scores, tally

        scores, tally = self._on(data, options, score, distinct=True)
        design = self.fitted.design
        if design.where and where is None:
            progress.note(f"The model's own --where applies: {design.where.name}")
        if tally.unseen:
            progress.note(f"{counted(tally.unseen, 'row')} had a level not seen in training, and got its mean effect.")
        if tally.imputed_rows:
            progress.note(f"{counted(tally.imputed_rows, 'row')} had a missing value, which was imputed.")
        if design.weights:
            progress.note(f"Rows are weighted by {design.weights.name}, in files that have it.")
        if design.transformed:
            progress.note(f"The scores are on the scale of {design.target.name}.")
        for reason, count in tally.dropped.items():
            progress.note(f"Left out {counted(count, 'row')} with {reason}.")
        return scores

    def to_sql(self) -> str:
        return to_sql(self.fitted)

    def save(self, path: Path) -> None:
        self._write(path, encode_stored(self.fitted))

    def _write(self, path: Path, content: bytes) -> None:
        url = storage.absolute(path)
        storage.replace(url, content, mode_for(url, self.sources))


class _Text(str):
    """Shows as itself at a prompt, not in quotes."""

    def __repr__(self) -> str:
        return str(self)


def fit(data: Any, *, out: Path | None = None, report: Path | None = None, **options: Any) -> Model:
    """Fit one model to all rows.

    `data` is a file, folder, glob or URL, a list of those, or a pandas, Polars or Arrow table.
    `options` are those of `lrpipe fit`, with underscores. `out` and `report` name files to write.
    """
    from lrpipe.fitting.from_sources import fit_sources  # the solvers bring SciPy, which predicting can do without

    for name in given_options(options).keys() & {*RUN_ONLY, *BACKTEST_ONLY}:
        owner = "backtest" if name in BACKTEST_ONLY else "run"
        raise InputError(f"{flag(name)} belongs to `lrpipe {owner}`. `fit` learns from all rows, and holds none out.")
    settings = make_settings(options)
    with start_engine(settings.resources) as engine:
        origins = origins_of(data, engine, distinct=True)
        for path in filter(None, (out, report)):
            refuse_overwrite(storage.absolute(path), origins)
        result = fit_sources(origins, settings, engine)
    note_bad_rows(result.dataset.tally, origins)
    model = Model(result.model, result.seconds, urls_of(origins))
    if out:
        model.save(out)
    if report:
        from lrpipe.report.page import render_report

        with progress.timed(model.seconds, "report"):
            sample = result.dataset.sample or Block.empty(result.model.design.layout)
            model._write(report, render_report(result.model, None, sample).encode())
    for remark in result.model.design.remarks:
        progress.note(remark)
    if not all(each.converged for each in (result.model.descent, result.model.absorption) if each):
        progress.warn(convergence(result.model))
    return model


def load(path: Path) -> Model:
    """The model in a model file, a workspace (its live version) or an online state."""
    url = storage.absolute(path)
    workspace = Workspace(path)
    if workspace.exists() or os.path.isdir(url):
        version = workspace.live(workspace.read())
        return Model(workspace.model(version), sources=[workspace.version_url(version, MODEL)])
    try:
        # A data file given by mistake may be huge, so look at its start first.
        content = storage.read(url) if storage.read(url, 0, 64).lstrip().startswith(b"{") else b"{}"
    except FileNotFoundError:
        raise InputError(
            f"{storage.shown(url)} does not exist. Give a model file, a workspace or an online state."
        ) from None
    if format_of(content) == ONLINE_FORMAT:
        from lrpipe.online.convert import model_of

        return Model(model_of(Learner.decode(content, storage.shown(url))), sources=[url])
    return Model(decode_stored(content, Fitted, MODEL_FORMAT, MODEL_VERSION, storage.shown(url)), sources=[url])


def stored_rows(workspace: Path, held_out: bool = False) -> "tuple[dask.array.Array, dask.array.Array]":
    """A workspace's training or held-out rows in stored order, as Dask arrays over its Zarr chunks.

    The first has the numeric terms, then the target. The second has codes into each factor's labels in
    the live model, with -1 for a level that the model lacks. Every chunk is checked as it is read.
    """
    from lrpipe.data.pool import HELD_OUT, TRAINING, Pool
    from lrpipe.data.stored import StoredDataset

    opened = Workspace(workspace)
    manifest = opened.read()
    labels = opened.model(opened.live(manifest)).linear.basis.labels
    assert manifest.design is not None
    pool = Pool(manifest.design, Serial(), [opened.stored(manifest, drop) for drop in manifest.accepted], limit=0)
    return StoredDataset(pool, HELD_OUT if held_out else TRAINING).arrays(labels)
