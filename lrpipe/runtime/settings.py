"""The one settings model, behind the command line, config files, flow parameters and Python keywords."""

import os
import re
import tomllib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from lrpipe.runtime import paths
from lrpipe.runtime.errors import InputError, quoted, suggestion

Names = tuple[str, ...]
Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e300)]
NonNegative = Annotated[float, Meta(ge=0, le=1e300)]


def _help(metavar: str, text: str) -> Meta:
    return Meta(title=metavar, description=text)


class Reading(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True):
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


class Settings(Reading, frozen=True, kw_only=True, omit_defaults=True):
    """Every option of `fit` and `run`."""

    target: Annotated[str | None, _help("COL", "The column to predict.")] = None
    features: Annotated[Names, _help("A,B", "Columns to predict from. Default: every other one.")] = ()
    exclude: Annotated[Names, _help("A,B", "Columns to leave out.")] = ()
    categorical: Annotated[Names, _help("A,B", "Columns to treat as categories.")] = ()
    formula: Annotated[str | None, _help("'Y ~ ...'", "The model in R syntax, in place of --target.")] = None
    derive: Annotated[Names, _help("'NAME = EXPR'", "A new column. May be repeated.")] = ()
    where: Annotated[str | None, _help("EXPR", "Learn only from rows where this holds.")] = None
    weights: Annotated[str | None, _help("COL", "Weighted least squares.")] = None
    missing: Annotated[Literal["impute", "drop", "error"], _help("", "Missing feature values.")] = "impute"
    timezone: Annotated[str | None, _help("NAME", "The clock that hour() and its like read. Default: the data's.")] = (
        None
    )
    intercept: Annotated[bool, _help("", "Fit through the origin.")] = True

    solver: Annotated[
        Literal["auto", "exact", "batch", "sgd", "minibatch", "cg"],
        _help("", "auto is exact while that fits --memory, else cg."),
    ] = "auto"
    epochs: Annotated[Count | None, _help("N", "Passes over the rows. Default: until converged.")] = None
    batch_size: Annotated[Count | None, _help("B", "Rows per minibatch update. Default: 10.")] = None
    learning_rate: Annotated[Positive | None, _help("A", "A constant rate, with the textbook update.")] = None
    decay: Annotated[tuple[Positive, Positive] | None, _help("C1,C2", "Rate = C1 / (t + C2).")] = None
    monitor_every: Annotated[Count | None, _help("N", "Rows per monitored cost. Default: 1000.")] = None
    alpha: Annotated[NonNegative | Literal["auto"], _help("A|auto", "Penalty; auto cross-validates.")] = 0.0
    l1_ratio: Annotated[float, Meta(ge=0, le=1), _help("R", "0 is ridge, 1 is lasso.")] = 0.0
    standardize: Annotated[bool, _help("", "Penalise coefficients in their own units.")] = True
    errors: Annotated[Literal["classical", "robust"], _help("", "Standard errors.")] = "classical"
    cluster: Annotated[str | None, _help("COL", "Standard errors clustered on this column.")] = None
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1), _help("N", "Seed of the shuffle and the split.")] = 0

    test_size: Annotated[float, Meta(ge=0, lt=1), _help("F", "Share of rows held out.")] = 0.1
    split_by: Annotated[str | None, _help("COL", "Rows that share this column stay on one side.")] = None
    max_rows: Annotated[Count | Literal["auto"] | None, _help("N|auto", "Train on a random N rows.")] = None
    window: Annotated[Count | None, _help("N", "Learn from the last N drops in name order.")] = None
    half_life: Annotated[Positive | None, _help("N", "Halve a drop's weight every N drops.")] = None
    gate: Annotated[NonNegative, _help("F", "Hold a model whose RMSE is this share worse.")] = 0.25

    memory: Annotated[str, _help("SIZE", "Peak memory of the process.")] = "1GB"
    threads: Annotated[Count | None, _help("N", "Default: all cores.")] = None
    scheduler: Annotated[str | None, _help("ADDRESS", "A Dask distributed scheduler.")] = None
    scratch: Annotated[str | None, _help("FOLDER", "Where fit keeps a temporary store.")] = None

    @property
    def penalised(self) -> bool:
        return self.alpha != 0

    @property
    def stochastic(self) -> bool:
        return self.solver in ("sgd", "minibatch")

    @property
    def textbook(self) -> bool:
        """Whether a rate is given, so that gradient solvers take the plain update."""
        return self.learning_rate is not None or self.decay is not None

    def subset(self, names: Names) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names}

    def identity(self, names: Names) -> dict[str, Any]:
        """What a stored hash covers of these options. One that format version 1 lacks counts only when it is set."""
        return {name: value for name, value in self.subset(names).items() if value or name not in _SINCE_VERSION_2}


READING: Names = Reading.__struct_fields__
RESOURCES = ("memory", "threads", "scheduler", "scratch")
RUN_ONLY = ("test_size", "split_by", "max_rows", "window", "half_life", "gate")
# Options that decide what a drop's stored rows hold. Changing one means reading the files again.
SHAPES_ROWS = (
    *READING,
    *("target", "features", "exclude", "categorical", "formula", "derive", "where", "weights"),
    *("missing", "timezone", "intercept", "cluster", "seed", "test_size", "split_by"),
)
_SINCE_VERSION_2 = ("date_format", "comment", "skip_lines", "timezone")
SHAPES_MODEL = tuple(name for name in Settings.__struct_fields__ if name not in (*RESOURCES, "gate"))
_COMMA_LISTS = ("names", "na_values", "skip_lines", "features", "exclude", "categorical", "decay")
_PATTERNS = {
    "delimiter": r"space|[\x01-\t\x0b\x0c\x0e-!#-\x7f]",
    "comment": r"none|[!#-~]",
    "date_format": r"(?=.*%[YyFD])([^%]|%[aAbBdDeFfHIjMmpRSTyYz%])+",
}
_ACCEPTED = {
    "delimiter": "one ASCII character, 'tab' or 'space'",
    "comment": "one ASCII character, or 'none'",
    "date_format": "a strptime format that has the year, such as '%d.%m.%y %H:%M'",
    "skip_lines": "line numbers from 1, such as 2,3",
    "decay": "two positive numbers, such as 5,200",
}
_NUMBERS_OR_AUTO = {"alpha": float, "max_rows": int}


def flag(name: str) -> str:
    return ("--no-" if name in ("intercept", "standardize") else "--") + name.replace("_", "-")


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([KMGT])(I?)B?", text.strip().upper())
    if not match:
        raise InputError(f"--memory {quoted(text)} is not a size. Write it like 768MB or 4GB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** ("KMGT".index(match[2]) + 1))


def given_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Options under their field names, laid over those of the `config` file if one is named."""
    given = {key.replace("-", "_"): value for key, value in options.items() if value is not None}
    for name in ("intercept", "standardize"):
        if f"no_{name}" in given:
            given[name] = not given.pop(f"no_{name}")
    if (config := given.pop("config", None)) is None:
        return given
    try:
        stored = tomllib.loads(paths.read(os.fspath(config)).decode("utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the config file {config}: {error.strerror or 'it is not there'}.") from None
    except ValueError as error:
        line = re.search(r"at (line \d+)", str(error))
        place = f"{config}, {line[1]}," if line else config
        raise InputError(f'The config file {place} is not TOML. Write each option like target = "price".') from None
    stored.pop("config", None)
    return given_options(stored) | given


def make_settings(options: Mapping[str, Any]) -> Settings:
    """Settings from options as people write them: lists with commas, numbers as text."""
    given = given_options(options)
    for name in given.keys() - set(Settings.__struct_fields__):
        hint = suggestion(name, Settings.__struct_fields__)
        raise InputError(f"There is no option {quoted(name)}. {hint}")
    tidy = {}
    for name, value in given.items():
        try:
            tidy[name] = getattr(msgspec.convert({name: _tidy(name, value)}, Settings, strict=False), name)
        except ValueError:
            raise InputError(f"{flag(name)} cannot be {quoted(value)}. It takes {_accepted(name)}.") from None
    settings = Settings(**tidy)
    parse_size(settings.memory)
    _refuse_conflicts(settings)
    return settings


def _tidy(name: str, value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    if name in _COMMA_LISTS:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        return [str(item).strip() for item in items if str(item).strip()]
    if name == "derive" and isinstance(value, Mapping):
        return [f"`{column}` = {text}" for column, text in value.items()]
    if name == "derive" and isinstance(value, str):
        return [value]
    if name in _NUMBERS_OR_AUTO and isinstance(value, str) and value != "auto":
        return _NUMBERS_OR_AUTO[name](value)
    if name in ("target", "weights", "cluster", "split_by") and isinstance(value, int):
        return str(value)
    if name == "delimiter":
        value = "\t" if value in ("tab", "\\t") else value
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if name in _PATTERNS and not re.fullmatch(_PATTERNS[name], str(value)):
        raise ValueError
    return value


def _accepted(name: str) -> str:
    """What an option takes, in words."""
    if name in _ACCEPTED:
        return _ACCEPTED[name]
    [field] = [field for field in msgspec.inspect.type_info(Settings).fields if field.name == name]  # type: ignore[attr-defined]
    return _in_words(field.type)


def _in_words(kind: msgspec.inspect.Type) -> str:
    match kind:
        case msgspec.inspect.Metadata(type=inner):
            return _in_words(inner)
        case msgspec.inspect.UnionType(types=choices):
            return " or ".join(_in_words(each) for each in choices if each != msgspec.inspect.NoneType())
        case msgspec.inspect.LiteralType(values=words):
            return " or ".join(f"'{word}'" for word in words)
        case msgspec.inspect.IntType() | msgspec.inspect.FloatType():
            bounds = {"above": kind.gt, "from": kind.ge, "and below": kind.lt, "up to": kind.le}
            limits = [f"{word} {bound:,}" for word, bound in bounds.items() if bound is not None and bound < 1e300]
            return " ".join(["a whole number" if isinstance(kind, msgspec.inspect.IntType) else "a number", *limits])
        case msgspec.inspect.BoolType():
            return "true or false"
    return "text"


def _refuse_conflicts(s: Settings) -> None:
    """Refuse, by name, every option that the others would leave without effect."""
    stochastic = ("sgd", "minibatch")
    takers = {
        "epochs": ("batch", *stochastic, "cg"),
        "learning_rate": ("batch", *stochastic),
        "decay": ("batch", *stochastic),
        "monitor_every": stochastic,
        "batch_size": ("minibatch",),
    }
    for name, solvers in takers.items():
        if getattr(s, name) is not None and s.solver not in solvers:
            raise InputError(f"{flag(name)} needs --solver {' or '.join(solvers)}.")
    errors = "--cluster" if s.cluster else "--errors robust" if s.errors == "robust" else ""
    iterative = s.solver not in ("auto", "exact")
    conflicts = [
        (s.formula and s.target, "--formula names the target itself. Leave out --target."),
        (s.formula and s.features, "--formula names the features itself. Leave out --features."),
        (s.date_format and s.date_order, "--date-format gives the order itself. Leave out --date-order."),
        (s.learning_rate and s.decay, "Give either --learning-rate or --decay, not both."),
        (s.l1_ratio and not s.penalised, "--l1-ratio needs a penalty. Add --alpha."),
        (not s.standardize and not s.penalised, "--no-standardize needs a penalty. Add --alpha."),
        (s.l1_ratio and iterative, f"--solver {s.solver} takes ridge only. --l1-ratio needs --solver exact."),
        (errors and iterative, f"{errors} needs --solver exact; {s.solver} gives no standard errors."),
        (errors and s.penalised, f"{errors} does not go with --alpha: a penalised fit has no errors."),
        (errors and s.half_life, f"{errors} does not go with --half-life, which has no standard errors."),
    ]
    for clash, message in conflicts:
        if clash:
            raise InputError(message)


def without(settings: Settings, names: Names) -> Settings:
    """The same settings with these options back at their defaults."""
    return msgspec.structs.replace(settings, **Settings().subset(names))
