"""The default priors of BayesFactor and JASP (Rouder et al. 2009, 2012; Liang et al. 2008).

Each term's coefficients are normal with the variance ``g * sigma**2``, and ``g`` is inverse gamma.
It is integrated out, which leaves a multivariate Cauchy, here written one coefficient at a time.
"""

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints

from jaxbf._errors import ModelError, suggest
from jaxbf._formula.predictors import Predictor
from jaxbf._formula.priors import Prior
from jaxbf._formula.terms import Effect, Grouping

SCALES = {"r_fixed": 0.5, "r_random": 1.0, "r_continuous": math.sqrt(2) / 4}


class _Level(dist.ImproperUniform):
    """Flat, and says where to start."""

    def __init__(self, loc: Any, scale: Any) -> None:
        self.loc, self.scale = loc, scale
        super().__init__(constraints.real, (), ())


class _Jeffreys(dist.ImproperUniform):
    """``1 / sigma``, with a typical value as its mean."""

    def __init__(self, typical: Any) -> None:
        self._typical = typical
        super().__init__(constraints.positive, (), ())

    @property
    def mean(self) -> Any:
        return self._typical

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return -jnp.log(value)


# The data pin sigma down, so these make no funnel. As subclasses they are not taken for one.
class _Cauchy(dist.Cauchy):
    pass


class _StudentT(dist.StudentT):
    pass


class _InverseHalfNormal(dist.Distribution):
    """``scale / abs(z)`` for a standard normal ``z``: the root of an inverse gamma of shape 1/2."""

    arg_constraints: ClassVar = {"scale": constraints.positive}
    support = constraints.positive

    def __init__(self, scale: Any) -> None:
        self.scale = scale
        super().__init__()

    @property
    def mean(self) -> Any:
        """The mean is infinite, and this is only asked for as a typical value."""
        return self.scale

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        z = self.scale / value
        return jnp.log(z / value) - z**2 / 2 + math.log(2 / math.pi) / 2

    def cdf(self, value: Any) -> Any:
        return jax.lax.erfc(self.scale / value / math.sqrt(2))


class Block(NamedTuple):
    """Coefficients that share a ``g``, their precision given that, and the input of its scale."""

    names: tuple[str, ...]
    precision: np.ndarray
    scale: str
    text: str

    def priors(self, fixed: Collection[str]) -> dict[str, Prior]:
        """Each one's prior given those before it, in the model that has only the free ones."""
        is_free = np.array([name not in fixed for name in self.names])
        precision = np.where(np.outer(is_free, is_free), self.precision, np.eye(len(is_free)))
        root = np.linalg.cholesky(precision[::-1, ::-1])[::-1, ::-1].T
        degrees = 1.0 + np.cumsum(is_free) - is_free
        arrays = np.tril(root, -1), np.diag(root).copy(), is_free * 1.0, degrees
        return {
            name: Prior(self.text, functools.partial(_conditional, self, at, arrays), False, True)
            for at, name in enumerate(self.names)
        }


def _conditional(block: Block, at: int, arrays: Sequence[np.ndarray], known: Mapping) -> Any:
    # As arrays, these are arguments of a program, which sub-models can then share.
    below, diagonal, is_free, degrees = map(jnp.asarray, arrays)
    scale = known[block.scale] * known["sigma"]
    if not at:
        return _Cauchy(0.0, scale / diagonal[0])
    earlier = jnp.stack([known[name] for name in block.names[:at]]) * is_free[:at]
    shifts = below[: at + 1, :at] @ earlier
    squares = scale**2 + jnp.sum((shifts[:at] + diagonal[:at] * earlier) ** 2)
    spread = jnp.sign(scale) * jnp.sqrt(squares / degrees[at])
    return _StudentT(degrees[at], -shifts[at] / diagonal[at], spread / diagonal[at])


def find_blocks(effects: Sequence[Effect], columns: Mapping[str, np.ndarray]) -> list[Block]:
    """One for each term of factors alone, and one for all other terms. Columns are centred."""
    if "b_Intercept" in columns:
        text = "cauchy(0, sqrt(2) * r_fixed * sigma)"
        return [Block(("b_Intercept",), np.full((1, 1), 0.5), "r_fixed", text)]
    blocks = []
    for effect in (own for own in effects if own.is_categorical):
        count = len(effect.coefficients)
        text = f"{'multivariate ' * (count > 1)}cauchy(0, r_fixed * sigma)"
        blocks.append(Block(effect.coefficients, np.eye(count), "r_fixed", text))
    if names := tuple(n for own in effects if not own.is_categorical for n in own.coefficients):
        design = np.column_stack([columns[name] for name in names])
        norms = np.linalg.norm(design, axis=0)
        if not norms.all() or np.linalg.cond(design / norms) > 1e7:
            raise ModelError(
                f"Of the columns {list(names)}, one is constant or a combination of the others, so "
                "the Zellner-Siow prior does not exist. Remove it from the formula."
            )
        text = "Zellner-Siow with the scale r_continuous"
        blocks.append(Block(names, design.T @ design / len(design), "r_continuous", text))
    return blocks


def jzs_priors(
    mean: Predictor, blocks: Sequence[Block], y: np.ndarray, is_logged: bool
) -> dict[str, Prior]:
    """The prior of every parameter."""
    y = (np.log(y) if is_logged else y) - mean.offset
    # Arrays, so that other data of this shape do not compile again.
    typical = np.array([y.mean(), y.std() or 1.0])
    found = {"Intercept": Prior("flat", functools.partial(_level, typical))}
    for block in blocks:
        found |= block.priors(())
    found = {name: found[name] for name in mean.coefficients}
    scale = Prior("r_random * sigma / abs(standard normal)", _random_scale, False, True)
    found |= {site: scale for grouping in mean.groupings for site in grouping.scales}
    return found | {"sigma": Prior("1 / sigma", functools.partial(_noise, typical))}


def _level(typical: np.ndarray, known: Mapping) -> Any:
    return _Level(*jnp.asarray(typical))


def _noise(typical: np.ndarray, known: Mapping) -> Any:
    return _Jeffreys(jnp.asarray(typical)[1])


def _random_scale(known: Mapping) -> Any:
    return _InverseHalfNormal(known["r_random"] * known["sigma"])


def read_scales(
    given: Mapping[str, Any], blocks: Sequence[Block], groupings: Sequence[Grouping]
) -> dict[str, Any]:
    """The inputs: those that are given, and the defaults of the other scales in use."""
    for name in (name for name in given if name not in SCALES and name.casefold().startswith("r")):
        raise ModelError(f'priors="jzs" has no scale {name!r}. {suggest(name, SCALES)}')
    used = [*(block.scale for block in blocks), *["r_random"] * bool(groupings)]
    return {name: value for name, value in SCALES.items() if name in used} | dict(given)


def require_jzs_form(syntax: Any, family: str, contrasts: Mapping[str, Any]) -> None:
    """Refuse what BayesFactor's linear models do not have."""
    cause = None
    if family not in ("gaussian", "lognormal"):
        cause = f"is for normal errors, and not for the {family} family. Give priors of your own"
    elif syntax.additions or syntax.others:
        cause = (
            "does not support trials(), se(), cens(), trunc() or a formula for sigma. Give priors "
            "of your own"
        )
    elif contrasts:
        cause = "codes every factor by orthonormal contrasts. Leave contrasts= out"
    elif () not in syntax.terms and syntax.terms not in ((), (("Intercept",),)):
        cause = "needs the intercept, except in a one-sample test: y ~ 0 + Intercept. Put it back"
    elif any(bar.correlated and len(bar.terms) > 1 for bar in syntax.bars):
        cause = "has no correlations between group-level terms. Write them as (1 + a || group)"
    if cause:
        raise ModelError(f'priors="jzs" {cause}.')
