"""Predictions for files and tables: one row for each input row, in order."""

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import polars as pl

from lrpipe.arrays import Array
from lrpipe.compute import progress
from lrpipe.compute.engine import Engine
from lrpipe.design.design import ABSENT, JOINER, FactorTerm, Variable, columns_of
from lrpipe.design.encoder import Encoder, Tally, unseen_levels
from lrpipe.design.retransformation import Retransformation, inverse_of
from lrpipe.design.scope import type_of
from lrpipe.errors import InputError, counted, listed, quoted
from lrpipe.linalg.block import Block, slices
from lrpipe.model.fitted import Fitted
from lrpipe.options.groups import Reading
from lrpipe.readers.origins import all_parts
from lrpipe.readers.parts import SourcePart
from lrpipe.readers.source import Source
from lrpipe.readers.table import Request

FAR = 0.5  # a value is far outside the training range if it passes an end by this share of the range
NEGLIGIBLE = 0.1  # a missing number leaves an interval valid if its term has this share of the noise's variance


@dataclass
class Remarks:
    """What the user should know about the predicted rows."""

    rows: int = 0
    far_rows: int = 0
    unseen: Counter[str] = field(default_factory=Counter)  # rows with a level not seen in training, by feature
    far: Counter[str] = field(default_factory=Counter)
    no_interval: Counter[str] = field(default_factory=Counter)  # rows, by reason
    tally: Tally = field(default_factory=Tally)

    @classmethod
    def sum(cls, many: Sequence["Remarks"]) -> "Remarks":
        return cls(
            sum(each.rows for each in many),
            sum(each.far_rows for each in many),
            sum((each.unseen for each in many), Counter()),
            sum((each.far for each in many), Counter()),
            sum((each.no_interval for each in many), Counter()),
            Tally.sum(each.tally for each in many),
        )

    def lines(self) -> Iterator[str]:
        if self.tally.unseen:
            rows = counted(self.tally.unseen, "row")
            yield f"{rows} had a level not seen in training ({listed(self.unseen)}), and got its mean effect."
        if self.tally.imputed_rows:
            rows = counted(self.tally.imputed_rows, "row")
            yield f"{rows} had a missing value ({listed(self.tally.missing)}), which was imputed."
        for reason, count in self.no_interval.items():
            yield f"{counted(count, 'row')} got no interval, since {reason}."
        if self.far_rows:
            yield f"{counted(self.far_rows, 'row')} lay far outside the training range ({listed(self.far)})."
        for reason, count in self.tally.dropped.items():
            yield f"{counted(count, 'row')} with {reason} got no prediction."


def _ordered(a: Array, b: Array) -> tuple[Array, Array]:
    return np.minimum(a, b), np.maximum(a, b)


@dataclass(frozen=True, eq=False)
class Predicting:
    """A model at work, with or without prediction intervals."""

    model: Fitted
    interval: float | None = None
    scale: str | None = None  # "link" for the linear predictor, "original" for the own units of a transformed target
    residuals: bool = False  # whether to read the target too, and give it less the prediction

    def __post_init__(self) -> None:
        if self.scale not in (None, "link", "original"):
            raise InputError(f"--scale cannot be {quoted(self.scale)}. It takes 'link' or 'original'.")
        if self.scale == "link" and self.residuals and self.model.family.link != "identity":
            raise InputError("--residuals does not go with --scale link: a target such as 0 has no value there.")
        if self.scale == "original" and not self.model.retransformation:
            self._refuse_original()
        if self.interval is not None:
            if not 0 < self.interval < 1:
                raise InputError(f"--interval {self.interval:g} must lie between 0 and 1, such as 0.95.")
            self.model.covariance_root()

    def _refuse_original(self) -> None:
        """A plain target is in its own units already."""
        design = self.model.design
        if inverse_of(design):
            raise InputError("This model has not kept the residuals that --scale original needs. Fit it again.")
        if design.transformed and type_of(design.target.expr) != "boolean":
            raise InputError(
                f"--scale original cannot undo {quoted(design.target.name)}. It undoes logarithms, roots, and "
                "adding or multiplying by a constant, in a model without a --family."
            )

    def remark(self) -> None:
        design = self.model.design
        if (design.transformed or self.model.retransformation) and not self._back:
            hint = " For its own units, pass --scale original." if self.model.retransformation else ""
            progress.note(f"Predictions are on the scale of {design.target.name}.{hint}")
        if self.interval and self.model.uneven_noise and getattr(self.model.inference, "kind", "") == "classical":
            progress.note(
                f"The noise varies with {self.model.uneven_noise}, and these intervals take it to be even: "
                "they are too narrow where it is large. Fit a transformed target, such as its log, or pass --weights."
            )

    @property
    def _outputs(self) -> list[str]:
        return ["prediction", *("lower", "upper") * bool(self.interval), *["residual"] * self.residuals]

    @property
    def _back(self) -> Retransformation | None:
        return self.model.retransformation if self.scale == "original" else None

    def _rescaled(self, predictor: Array) -> Array:
        """From the scale of the linear predictor to that of the output."""
        if self._back:
            return self._back.inverse(predictor)
        return predictor if self.scale == "link" else self.model.design.family.mean(predictor)

    def _prediction(self, predictor: Array) -> Array:
        return self._back.expected(predictor) if self._back else self._rescaled(predictor)

    def parts(self, origins: Sequence[Any], reading: Reading, keep: Sequence[str], engine: Engine) -> list[SourcePart]:
        if self.interval and self.model.absorption:
            raise InputError(
                "--interval does not go with absorbed effects, which have no standard errors. Leave it out."
            )
        if clash := set(self._outputs).intersection(keep):
            raise InputError(f"--keep {quoted(min(clash))} would clash with an output column. Rename it first.")
        design = self.model.design.for_prediction()
        use = functools.partial(Source.parts, design=design, keep=keep, labelled=self.residuals)
        needed = columns_of(design.variables if self.residuals else design.inputs)
        return all_parts(origins, Request.of(design, [*keep, *needed], reading), use, engine)

    def frames(self, part: SourcePart, remarks: Remarks) -> Iterator[pl.DataFrame]:
        for batch in part.batches():
            encoder = Encoder(part.design, batch, labelled=self.residuals)
            usable = encoder.usable(remarks.tally)
            block = encoder.block if usable is None else encoder.block.take(usable)
            columns = self.columns(block, remarks)
            if usable is not None:
                for name, values in columns.items():
                    columns[name] = np.full(batch.rows, np.nan)
                    columns[name][usable] = values
            remarks.rows += batch.rows
            yield pl.DataFrame(batch.kept | columns, nan_to_null=usable is not None or bool(self.interval))

    def columns(self, block: Block, remarks: Remarks) -> dict[str, Array]:
        self._count_far(block, remarks)
        if (unseen := unseen_levels(block, self.model.linear)).any():
            remarks.tally.unseen += int(unseen.any(axis=1).sum())
            grouping: list[FactorTerm | Variable] = [*self.model.design.factors, *self.model.design.absorbed]
            remarks.unseen += Counter(dict(zip((each.name for each in grouping), unseen.sum(axis=0).tolist())))
        predictor = self.model.linear.predict(block)
        columns = {"prediction": self._prediction(predictor)}
        if self.interval:
            columns["lower"], columns["upper"] = self._bounds(block, predictor, self.interval, remarks)
        if self.residuals:
            target = block.target.astype(np.float64)
            columns["residual"] = (self._back.inverse(target) if self._back else target) - columns["prediction"]
        return columns

    def _bounds(self, block: Block, predictor: Array, level: float, remarks: Remarks) -> tuple[Array, Array]:
        block = block.recoded(self.model.linear.basis.labels)
        half = self._half_widths(block, level, self.model.family.is_squared)
        for reason, rows in self._without_interval(block):
            remarks.no_interval += Counter({reason: int(np.count_nonzero(rows & ~np.isnan(half)))})
            half[rows] = np.nan
        return _ordered(self._rescaled(predictor - half), self._rescaled(predictor + half))

    def band(self, block: Block) -> dict[str, Array]:
        """The predictions, with bounds for them and not for new rows. NaN where the model cannot state those."""
        predictor = self.model.linear.predict(block)
        half = np.full(len(block), np.nan)
        if self.interval:
            block = block.recoded(self.model.linear.basis.labels)
            half = self._half_widths(block, self.interval, False)
            for _, rows in self._without_estimate(block, False):
                half[rows] = np.nan
        lower, upper = _ordered(self._prediction(predictor - half), self._prediction(predictor + half))
        return {"prediction": self._prediction(predictor), "lower": lower, "upper": upper}

    def _count_far(self, block: Block, remarks: Remarks) -> None:
        low, high = self.model.feature_ranges
        margin = FAR * (high - low)
        low = low - margin
        high = high + margin
        least, most, _ = block.extremes[:, : len(low)]
        far = np.zeros(len(block), bool)
        for j in np.flatnonzero((high > low) & ((least < low) | (most > high))).tolist():
            outside = (block.column(j) < low[j]) | (block.column(j) > high[j])
            number = self.model.design.numeric[j]
            remarks.far[number.whole or number.name] += int(outside.sum())
            far |= outside
        remarks.far_rows += int(far.sum())

    def _without_estimate(self, block: Block, with_noise: bool) -> Iterator[tuple[str, Array]]:
        model = self.model
        basis = model.linear.basis

        def having(columns: list[int]) -> Array:
            found = (np.any(basis.expand(piece)[:, columns] != 0, axis=1) for piece in slices([block], basis.size))
            return np.concatenate([np.empty(0, bool), *found])

        if model.certain:
            yield "a separated term has no error", having(model.certain)
        explained = {*model.aliased, *model.separated}
        errors = zip(model.columns, (model.std_errors or {}).items())
        if not with_noise and (
            unknown := [at for at, (name, error) in errors if error is None and name not in explained]
        ):
            yield "one of its terms has no standard error", having(unknown)
        yield "nothing shows how far a new level lies from the others", np.min(block.codes, axis=1, initial=0) < 0

    def _without_interval(self, block: Block) -> Iterator[tuple[str, Array]]:
        """The rows whose error the model cannot state, with the reason."""
        model = self.model
        predictor = self.model.predictor
        assert model.inference is not None
        if model.uneven_noise and model.inference.kind != "classical":
            remedy = "fit a transformed target, such as its log, or pass --weights"
            yield (
                f"the noise varies with {model.uneven_noise}, and so no one width is right ({remedy})",
                np.ones(len(block), bool),
            )
        yield from self._without_estimate(block, model.family.is_squared)
        is_gaussian = model.family.is_squared  # an interval for a mean has no noise to hide it in
        unknown = "the error of an imputed value would come on top"
        for j in np.flatnonzero(block.extremes[2, : len(model.design.numeric)]).tolist():
            variance = (predictor.theta[1 + j] * predictor.spread[1 + j]) ** 2
            if j in model.design.smoothed or variance > NEGLIGIBLE * model.rmse**2 * is_gaussian:
                yield unknown, np.isnan(block.column(j))
        for f, factor in enumerate(model.design.factors):
            if factor.multiplier is not None:
                yield unknown, block.labels.lists[f].str.ends_with(JOINER + ABSENT).to_numpy()[block.codes[:, f]]

    def _half_widths(self, block: Block, level: float, with_noise: bool) -> Array:
        """For the linear predictor, or for a new observation of weight 1."""
        from scipy.special import stdtrit

        inference = self.model.inference
        basis = self.model.linear.basis
        root = self.model.covariance_root()
        assert inference is not None
        variances = [np.empty(0)]
        for piece in slices([block], basis.size):
            variances.append(((basis.expand(piece) @ root) ** 2).sum(axis=1))
        freedom = inference.freedom
        noise = 0.0
        if with_noise:
            freedom = inference.df_residual
            noise = self.model.dispersion or (np.nan if inference.residual_sd is None else inference.residual_sd**2)
        widths: Array = stdtrit(freedom, (1 + level) / 2) * np.sqrt(np.concatenate(variances) + noise)
        return widths

    def empty(self, keep: Sequence[str]) -> pl.DataFrame:
        return pl.DataFrame(schema=dict.fromkeys(keep, pl.String) | dict.fromkeys(self._outputs, pl.Float64))

    def collect(self, part: SourcePart) -> tuple[list[pl.DataFrame], Remarks]:
        remarks = Remarks()
        return list(self.frames(part, remarks)), remarks
