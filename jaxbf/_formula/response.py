"""The left-hand side of a formula: the response, its trials, and how it was recorded."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from jaxbf._errors import ModelError
from jaxbf._formula.design import Designer
from jaxbf._formula.likelihood.families import FAMILIES
from jaxbf._formula.likelihood.recording import INTERVAL, LEFT, RIGHT, Censoring, Recording
from jaxbf._formula.syntax import Syntax
from jaxbf._model.expressions import Expression, parse_expression

MAX_CATEGORIES = 30
_CODES = {"left": LEFT, "none": 0, "right": RIGHT, "interval": INTERVAL, "false": 0, "true": RIGHT}
_FLAGS = {"TRUE": True, "True": True, "T": True, "FALSE": False, "False": False, "F": False}


class Response(NamedTuple):
    """The rows' values, with the names of any categories, and whether ``sigma`` is left out."""

    y: np.ndarray
    trials: np.ndarray | None
    recording: Recording
    categories: tuple[str, ...] = ()
    lacks_sigma: bool = False


def read_response(designer: Designer, syntax: Syntax, family: str) -> Response:
    """Read and check the response of the designer's rows."""
    table, column = designer.table, parse_expression(syntax.response).name
    found, categories = read_conditions(designer, syntax, family), tuple[str, ...]()
    has_labels = bool(column) and table.has_labels(str(column))
    if family == "cumulative" and has_labels and not table.is_ordered(str(column)):
        raise ModelError(
            f"The response {column!r} has labels in no stated order. Make it an ordered "
            "pandas.Categorical, or number its categories from 1."
        )
    if has_labels and family in ("bernoulli", "cumulative"):
        codes, categories = table.factor(str(column))
    if categories and (family == "cumulative" or len(categories) == 2):
        y = codes + float(family == "cumulative")
    else:
        y = np.array(designer.numbers(syntax.response))

    def require(is_valid: np.ndarray, rule: str, remedy: str) -> None:
        if (bad := np.flatnonzero(~is_valid)).size:
            raise ModelError(
                f"The response {syntax.response!r} is {y[bad[0]]:g} in {table.row(bad[0])}, but "
                f"{rule} ({bad.size:,} rows are not). Correct the data, or {remedy}."
            )

    rule, holds = FAMILIES[family].support
    require(
        holds(y, found.trials),
        f"for the {family} family it must be {rule}",
        "choose another family",
    )
    if family == "cumulative":
        if not 2 <= y.max() <= MAX_CATEGORIES:
            raise ModelError(
                f"The response {syntax.response!r} has {y.max():g} categories, and the cumulative "
                f"family takes from 2 to {MAX_CATEGORIES}. Merge some categories, or choose "
                "another family."
            )
        categories = categories or tuple(str(at + 1) for at in range(int(y.max())))
    _, low, high, _ = recording = found.recording
    if low is not None:
        require(
            (y > low) & (y <= high), "it must be within the bounds of trunc()", "widen the bounds"
        )
    if "cens" in syntax.additions:
        codes, upper = _read_censoring(designer, syntax.additions["cens"])
        require(
            (codes != INTERVAL) | (upper > y),
            "it must be below its interval's upper end",
            "correct the upper end in cens()",
        )
        if low is not None:
            require(
                (codes != RIGHT) | (y < high),
                "if censored it must be below the ub of trunc()",
                "raise that bound",
            )
        recording = recording._replace(censoring=Censoring.of(y, codes, upper))
    return found._replace(y=y, recording=recording, categories=categories)


def read_conditions(designer: Designer, syntax: Syntax, family: str) -> Response:
    """All that is known of the rows before their responses are, which are 0 for now."""
    given, size = syntax.additions, designer.table.size
    if ("trials" in given) != (family == "binomial"):
        raise ModelError(
            "The binomial family needs trials(), and no other family takes it; this model's family "
            f"is {family}. Write successes | trials(n) with family='binomial'."
        )
    trials = designer.numbers(given["trials"]["x"]) if "trials" in given else None
    if trials is not None and (bad := np.flatnonzero((trials % 1 != 0) | (trials < 0))).size:
        raise ModelError(
            f"The number of trials in trials() is {trials[bad[0]]:g} in "
            f"{designer.table.row(bad[0])}, and must be a whole number from 0. Correct or drop "
            "such rows."
        )
    takers = {
        "se": ["gaussian", "student"],
        "cens": [name for name, own in FAMILIES.items() if own.tails],
        # At a small phi, rounding would decide a beta's probability between two bounds.
        "trunc": [name for name, own in FAMILIES.items() if own.tails and name != "beta"],
    }
    for name in (name for name in takers if name in given and family not in takers[name]):
        raise ModelError(
            f"{name}() is not supported for the {family} family. Those that take it are "
            f"{', '.join(takers[name])}."
        )
    recording, has_sigma = Recording(), True
    if "se" in given:
        flag = given["se"]["sigma"].name if "sigma" in given["se"] else "FALSE"
        errors = designer.numbers(given["se"]["x"])
        if flag not in _FLAGS:
            raise ModelError("Write se(column), or se(column, sigma = TRUE) to add a residual sd.")
        has_sigma, recording = _FLAGS[flag], Recording(errors)
        if (bad := np.flatnonzero(errors < 0 if has_sigma else errors <= 0)).size:
            raise ModelError(
                f"The standard error in se() is {errors[bad[0]]:g} in "
                f"{designer.table.row(bad[0])}, and must be positive. Correct or drop such rows."
            )
    if "trunc" in given:
        low, high = (
            designer.numbers(given["trunc"][key], True)
            if key in given["trunc"]
            else np.full(size, x)
            for key, x in (("lb", -np.inf), ("ub", np.inf))
        )
        is_count = FAMILIES[family].is_count
        if not np.all(low <= high if is_count else low < high):
            raise ModelError("In trunc(), lb must be below ub in every row. Correct the bounds.")
        low = np.ceil(low) - 1 if is_count else np.nextafter(low, -np.inf) - 1e-300
        recording = recording._replace(low=low, high=np.floor(high) if is_count else high)
    return Response(np.zeros(size), trials, recording, (), not has_sigma)


def _read_censoring(designer: Designer, given: Mapping[str, Expression]) -> tuple:
    table, column = designer.table, given["x"].name
    if column and table.has_labels(column):
        numbers, labels = table.factor(column)
        codes = np.array([_CODES.get(label.casefold(), np.nan) for label in labels])[numbers]
    else:
        codes = designer.numbers(given["x"])
    if (bad := np.flatnonzero(~np.isin(codes, (LEFT, 0, RIGHT, INTERVAL)))).size:
        raise ModelError(
            f"cens() cannot read the censoring code in {table.row(bad[0])}. Give 'left', 'none', "
            "'right' or 'interval', or -1, 0, 1 or 2 for those, or True for a value that is "
            "censored on the right."
        )
    if "y2" not in given and np.any(codes == INTERVAL):
        raise ModelError("Some rows are censored to an interval. Write cens(column, upper_end).")
    return codes, designer.numbers(given["y2"], True) if "y2" in given else codes * np.nan
