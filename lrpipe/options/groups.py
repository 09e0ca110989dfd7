"""The options, in groups. The command line, config files, flows and Python keywords all read these declarations."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_type_hints

import msgspec
from msgspec import Meta

Names = tuple[str, ...]
SolverName = Literal["auto", "exact", "batch", "sgd", "minibatch", "cg"]
FamilyName = Literal["gaussian", "binomial", "poisson", "gamma", "tweedie"]
LossName = Literal["squared", "huber", "quantile"]
Every = Literal["auto", "day", "week", "month", "year"]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e300)]
NonNegative = Annotated[float, Meta(ge=0, le=1e300)]


def _help(metavar: str, text: str) -> Meta:
    return Meta(title=metavar, description=text)


class Reading(msgspec.Struct, frozen=True, kw_only=True):
    """How files are read."""

    names: Annotated[Names, _help("A,B", "Column names of a file with no header.")] = ()
    delimiter: Annotated[str | None, _help("CHAR", "Field separator, 'tab' or 'space'. Default: detected.")] = None
    encoding: Annotated[str | None, _help("NAME", "Text encoding, such as cp1251. Default: detected.")] = None
    decimal: Annotated[Literal[".", ","] | None, _help("", "Decimal mark. Default: detected.")] = None
    date_order: Annotated[Literal["dmy", "mdy", "ymd"] | None, _help("", "What 01/02/24 means.")] = None
    date_format: Annotated[str | None, _help("FORMAT", "How times are written, such as %y%m%d.")] = None
    comment: Annotated[str | None, _help("CHAR", "Ignore lines that start with this, or 'none'.")] = None
    skip_lines: Annotated[tuple[Count, ...], _help("N,M", "Ignore these lines of each file, counted from 1.")] = ()
    na_values: Annotated[Names, _help("A,B", "Further values that mean missing, such as -200.")] = ()
    sheet: Annotated[str | None, _help("NAME", "The sheet of an .xlsx file. Default: the first visible.")] = None
    bad_rows: Annotated[Literal["error", "skip"], _help("", "Rows that cannot be parsed.")] = "error"


class Columns(msgspec.Struct, frozen=True, kw_only=True):
    """What to fit: the role of each column, and which rows count."""

    target: Annotated[str | None, _help("COL", "The column to predict.")] = None
    features: Annotated[Names, _help("A,B", "Columns to predict from. Default: every other one.")] = ()
    exclude: Annotated[Names, _help("A,B", "Columns to leave out.")] = ()
    categorical: Annotated[Names, _help("A,B", "Columns to treat as categories.")] = ()
    formula: Annotated[str | None, _help("'Y ~ ...'", "The model in R syntax, in place of --target.")] = None
    smooth: Annotated[Names, _help("A,B|all", "Numeric features that get a curve in place of a line.")] = ()
    absorb: Annotated[Names, _help("A,B", "Fixed effects, with any number of levels. A^B combines two.")] = ()
    family: Annotated[FamilyName, _help("", "binomial is logistic. The last three have a log link.")] = "gaussian"
    power: Annotated[float, Meta(gt=1, lt=2), _help("P", "Of Tweedie's variance.")] = 1.5
    loss: Annotated[LossName, _help("", "huber and quantile resist outliers in the target.")] = "squared"
    quantile: Annotated[float, Meta(gt=0, lt=1), _help("Q", "The share of rows below the fit.")] = 0.5
    offset: Annotated[str | None, _help("EXPR", "Added to the linear predictor, such as log(exposure).")] = None
    derive: Annotated[Names, _help("'NAME = EXPR'", "A new column. May be repeated.")] = ()
    where: Annotated[str | None, _help("EXPR", "Learn only from rows where this holds.")] = None
    weights: Annotated[str | None, _help("COL", "How much each row counts.")] = None
    missing: Annotated[Literal["impute", "drop", "error"], _help("", "Missing feature values.")] = "impute"
    timezone: Annotated[str | None, _help("NAME", "The clock that hour() and its like read. Default: the data's.")] = (
        None
    )
    intercept: Annotated[bool, _help("", "Fit through the origin.")] = True
    cluster: Annotated[str | None, _help("A,B", "Standard errors clustered on one to three columns.")] = None
    time: Annotated[
        str | None, _help("COL", "The column that orders drops or periods. Drops go by name without it.")
    ] = None
    every: Annotated[Every | None, _help("", "The periods of a column of times. auto is month.")] = None
    split_by: Annotated[str | None, _help("COL", "Rows that share this column stay on one side.")] = None


class Solving(msgspec.Struct, frozen=True, kw_only=True):
    """How the coefficients and their errors are found."""

    solver: Annotated[SolverName, _help("", "auto is exact while that fits --memory, else cg.")] = "auto"
    epochs: Annotated[Count | None, _help("N", "Passes over the rows. Default: until converged.")] = None
    batch_size: Annotated[Count | None, _help("B", "Rows per minibatch update. Default: 10.")] = None
    learning_rate: Annotated[Positive | None, _help("A", "A constant rate, with the textbook update.")] = None
    decay: Annotated[tuple[Positive, Positive] | None, _help("C1,C2", "Rate = C1 / (t + C2).")] = None
    monitor_every: Annotated[Count | None, _help("N", "Rows per monitored cost. Default: 1000.")] = None
    errors: Annotated[Literal["classical", "robust"], _help("", "Standard errors.")] = "classical"

    @property
    def stochastic(self) -> bool:
        return self.solver in ("sgd", "minibatch")

    @property
    def textbook(self) -> bool:
        """Whether a rate is given, so that gradient solvers take the plain update."""
        return self.learning_rate is not None or self.decay is not None


class Penalty(msgspec.Struct, frozen=True, kw_only=True):
    """Ridge, lasso or elastic net."""

    alpha: Annotated[NonNegative | Literal["auto"], _help("A|auto", "Penalty; auto cross-validates.")] = 0.0
    l1_ratio: Annotated[float, Meta(ge=0, le=1), _help("R", "0 is ridge, 1 is lasso.")] = 0.0
    standardize: Annotated[bool, _help("", "Penalise coefficients in their own units.")] = True

    @property
    def applies(self) -> bool:
        return self.alpha != 0


class Splitting(msgspec.Struct, frozen=True, kw_only=True):
    """Which rows are held out, and the random order of the others."""

    seed: Annotated[int, Meta(ge=0, le=2**32 - 1), _help("N", "Seed of the shuffle and the split.")] = 0
    test_size: Annotated[float, Meta(ge=0, lt=1), _help("F", "Share of rows held out.")] = 0.1


class Retraining(msgspec.Struct, frozen=True, kw_only=True):
    """What a workspace learns from, and what it publishes."""

    max_rows: Annotated[Count | Literal["auto"] | None, _help("N|auto", "Train on a random N rows.")] = None
    window: Annotated[Count | None, _help("N", "Learn from the newest N drops.")] = None
    half_life: Annotated[
        Positive | Literal["auto"] | None, _help("N|auto", "Halve a weight every N drops or periods.")
    ] = None
    gate: Annotated[NonNegative, _help("F", "Hold a model that scores this share worse.")] = 0.25


class Resources(msgspec.Struct, frozen=True, kw_only=True):
    """Where the work runs. These never change a result."""

    memory: Annotated[str, _help("SIZE", "Peak memory of the process.")] = "1GB"
    threads: Annotated[Count | None, _help("N", "Default: all cores.")] = None
    scheduler: Annotated[str | None, _help("ADDRESS", "A Dask distributed scheduler.")] = None
    scratch: Annotated[str | None, _help("FOLDER", "Where fit keeps a temporary store.")] = None


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """All groups. Users and stored files see their options side by side, without the groups."""

    columns: Columns = Columns()
    solving: Solving = Solving()
    penalty: Penalty = Penalty()
    splitting: Splitting = Splitting()
    retraining: Retraining = Retraining()
    resources: Resources = Resources()
    reading: Reading = Reading()

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "Settings":
        """From what `options` gave."""
        return msgspec.convert(dict.fromkeys(GROUPS, options), cls)

    def __getitem__(self, name: str) -> Any:
        return getattr(getattr(self, GROUP_OF[name]), name)

    def options(self, without: Names = ()) -> dict[str, Any]:
        """Those that differ from their defaults, as JSON holds them. So a new option changes nothing that is stored."""
        changed = {name: self[name] for name in GROUP_OF if name not in without and self[name] != DEFAULTS[name]}
        return {name: list(value) if isinstance(value, tuple) else value for name, value in changed.items()}

    def changed(self, **options: Any) -> "Settings":
        return Settings.of(self.options() | options)


GROUPS: dict[str, Any] = {field.name: field.type for field in msgspec.structs.fields(Settings)}
GROUP_OF = {name: group for group, kind in GROUPS.items() for name in kind.__struct_fields__}
HINTS = {name: hint for kind in GROUPS.values() for name, hint in get_type_hints(kind, include_extras=True).items()}
DEFAULTS = Settings()
READING: Names = Reading.__struct_fields__
RESOURCES: Names = Resources.__struct_fields__
RUN_ONLY = ("test_size", "split_by", "time", *Retraining.__struct_fields__)
BACKTEST_ONLY = ("every",)
NOT_IN_BACKTEST = (*Solving.__struct_fields__, "cluster", "split_by", "test_size", "max_rows", "gate")
# Options that decide what a drop's stored rows hold. Changing one means reading the files again.
SHAPES_ROWS = (*READING, *Columns.__struct_fields__, *Splitting.__struct_fields__)
SHAPES_MODEL = tuple(name for name in GROUP_OF if name not in (*RESOURCES, "gate"))


def discount_at(age: int, half_life: float | None) -> float:
    """What the weights of a drop or period are multiplied by, once so many have followed it."""
    return max(0.5 ** (age / half_life), 1e-200) if half_life else 1.0


def flag(name: str) -> str:
    return ("--no-" if name in ("intercept", "standardize") else "--") + name.replace("_", "-")
