"""The NumPyro function of a mixed model."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag

from jaxbf._formula.likelihood.collapsed import (
    Collapsed,
    CrossProducts,
    cross_products,
    suited_to,
    with_response,
)
from jaxbf._formula.likelihood.families import Family, Merging, to_logit
from jaxbf._formula.likelihood.layout import Layout, Likelihood, lay_out
from jaxbf._formula.likelihood.orthogonal import Orthogonal
from jaxbf._formula.likelihood.quadrature import Levels, distinct_levels, integrate
from jaxbf._formula.likelihood.recording import Recorded, Recording
from jaxbf._formula.predictors import Predictor, correlation_site
from jaxbf._formula.priors import Prior
from jaxbf._formula.terms import Grouping
from jaxbf._model.distributions import Correlation, key_from

# With more parameters, MCMC would have to run on the costly density that quadrature gives.
_MAX_WEIGHED = 24
# Sampling the effects directly takes far fewer evaluations than MCMC, so each may cost more.
_ROWS_PER_PRODUCT = 2


@dataclass(frozen=True, eq=False)
class MixedModel:
    """Data and priors. Calling it with the priors' inputs runs the model.

    An input named like the ``response`` takes the place of ``y``.

    Attributes
    ----------
    link
        Unless the family has taken care of it.
    coefficients, fixed, centres, offset, groupings
        Those of the mean's `Predictor`, with the largest grouping first.
    others
        The predictors of the family's other parameters.
    sums
        If Gaussian group effects are integrated out.
    layout, levels
        Otherwise, the distinct rows; and if quadrature integrates the effects, the distinct levels.
        With none of the three, this is the plain density, which can also be simulated.
    """

    family: Family
    link: str
    response: str
    y: np.ndarray
    trials: np.ndarray | None
    offset: np.ndarray
    coefficients: tuple[str, ...]
    fixed: np.ndarray
    centres: np.ndarray
    groupings: tuple[Grouping, ...]
    priors: Mapping[str, Prior]
    sums: CrossProducts | None
    layout: Layout | None
    recording: Recording
    others: tuple[Predictor, ...]
    categories: tuple[str, ...]
    levels: Levels | None = None

    def __call__(self, /, **inputs: Any) -> None:
        known, drawn = dict(inputs), dict[str, Any]()

        def sample(name: str) -> Any:
            if name not in drawn:
                prior = self.priors[name]
                if prior.uses_sigma:
                    known.update(drawn, sigma=sample("sigma"))
                drawn[name] = numpyro.sample(
                    name, prior.make(known if prior.uses_sigma else inputs)
                )
            return drawn[name]

        def sample_roots(groupings: Sequence[Grouping]) -> list[Any]:
            return [
                jnp.stack([sample(site) for site in g.scales])[:, None]
                * self._correlation_root(g, inputs)
                for g in groupings
            ]

        b = jnp.array([sample(name) for name in self.coefficients], float)
        if "Intercept" in self.priors:
            sign = 1 if "Intercept" in self.family.extras else -1
            numpyro.deterministic("b_Intercept", sample("Intercept") + sign * self.centres @ b)
        roots = sample_roots(self.groupings)
        extras = {name: sample(name) for name in self.family.extras if name in self.priors}
        y = inputs.get(self.response, self.y)
        if self.sums is not None:
            self._observe_collapsed(self.sums, y, b, roots, extras.get("sigma", jnp.ones(())))
            return
        rows = ... if self.layout is None else self.layout.rows
        for own in self.others:
            weights = jnp.array([sample(name) for name in own.coefficients], float)
            if own.intercept in own.coefficients:
                numpyro.deterministic(
                    f"b_{own.owner}_Intercept", weights[0] - own.centres @ weights
                )
            eta = _predict(own, weights, sample_roots(own.groupings), rows)
            extras[own.owner] = jnp.exp(eta) + (own.owner == "nu")
        if self.recording.errors is not None:
            extras["sigma"] = jnp.sqrt(
                extras.get("sigma", 0) ** 2 + self.recording.errors[rows] ** 2
            )
        args = [extras[name] for name in self.family.extras]
        if self.layout is None:
            fn = self._distribution(_predict(self, b, roots, rows), args, y is self.y)
        else:
            fn = self._laid_out(self.layout, y, b, roots, args)
        numpyro.sample(self.response, fn, obs=y)

    @property
    def merging(self) -> Merging | None:
        """The family's, unless rows with one predictor can differ in something else.

        Merged ratings take work for every category, which seldom pays in a crossed design.
        """
        is_dear = "Intercept" in self.family.extras and len(self.groupings) > 1
        return None if self.others or self.recording.is_cut or is_dear else self.family.merging

    def arranged(self) -> "MixedModel":
        """The plain model with its effects integrated out, or else with its rows laid out."""
        is_normal = self.family.distribution in (dist.Normal, dist.LogNormal)
        has_one_scale = self.recording.errors is None or "sigma" not in self.priors
        if is_normal and has_one_scale and not (self.others or self.recording.is_cut):
            sums = cross_products(self._whitened(self.y), *self._whitened_design())
            if sums is not None:
                return replace(self, sums=sums)
        return self._laid_out_rows()

    def _laid_out_rows(self) -> "MixedModel":
        layout = lay_out(self.fixed, self.offset, self.groupings, bool(self.merging))
        return replace(self, sums=None, layout=layout)

    def _whitened(self, y: Any) -> Any:
        """(..., row) normal responses, less the offset, in units of any known errors."""
        log: Any = np.log if isinstance(y, np.ndarray) else jnp.log
        linked = (log(y) if self.family.logs_response else y) - self.offset
        return linked if self.recording.errors is None else linked / self.recording.errors

    def _whitened_design(self) -> tuple[np.ndarray, Sequence[Grouping]]:
        if (errors := self.recording.errors) is None:
            return self.fixed, self.groupings
        return self.fixed / errors[:, None], [
            g._replace(columns={name: own / errors for name, own in g.columns.items()})
            for g in self.groupings
        ]

    def integrated(self, has_own_data: bool, rule: int) -> "MixedModel":
        """The same model, with its group effects integrated by quadrature if that is quicker."""
        if self.layout is None or self.merging is None or len(self.priors) > _MAX_WEIGHED:
            return self
        sums = self._sums(self.layout, self.y) if has_own_data else None
        levels = distinct_levels(self.layout, sums, rule)
        return self if levels is None else replace(self, levels=levels)

    def expanded(self) -> "MixedModel":
        """The same model with no effects integrated out, unless its rows are too many for that."""
        sums = self.sums
        if sums is None or sums.decomposition or not self.groupings:
            return self
        if len(self.y) > _ROWS_PER_PRODUCT * sums.cross.size:
            return self
        return self._laid_out_rows()

    def _distribution(self, eta: Any, extras: Sequence[Any], is_own: bool, rows: Any = ...) -> Any:
        args = [
            to_logit(eta, self.link),
            *extras,
            *([] if self.trials is None else [self.trials[rows]]),
        ]
        if not self.recording.is_cut:
            return self.family.distribution(*args)
        recording = jax.tree.map(lambda own: own[rows], self.recording)
        return Recorded(self.family, args, recording, is_own)

    @property
    def _trials(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.trials is None else self.trials

    def _sums(self, layout: Layout, y: Any) -> list[Any]:
        assert self.merging is not None
        own_fn, both = self.merging.statistics, [y, self._trials]
        return [*map(layout.add_up, own_fn(*both, len(self.categories)) if own_fn else both)]

    def _laid_out(self, layout: Layout, y: Any, b: Any, roots: list, extras: list) -> Likelihood:
        merging, levels = self.merging, self.levels
        pairs = [] if levels else zip(self.groupings, roots, strict=True)
        eta = (levels.layout if levels else layout).predictor(
            b, [_sample_effects(*pair) for pair in pairs]
        )
        if merging is None:
            # An empty place gets the first row's data, whose density is finite if the model's is.
            fn = self._distribution(eta, extras, y is self.y, layout.rows)
            terms = jnp.where(layout.counts > 0, fn.log_prob(y[layout.rows]), 0)
            return Likelihood(self._by_row(extras), len(y), jnp.sum(terms))
        sums = [x[:, levels.numbers] if levels else x for x in self._sums(layout, y)]

        def place_fn(eta: Any) -> Any:
            return merging.of_sums(to_logit(eta, self.link), *sums, *extras)

        by_row, rest = self._by_row(extras), merging.of_rows(y, self._trials, *extras)
        if levels is None:
            return Likelihood(by_row, len(y), rest + jnp.sum(place_fn(eta)))
        loadings = jnp.tensordot(roots[0].T, levels.layout.columns[0], 1)
        total, is_inexact = integrate(place_fn, eta, loadings, levels)
        return Likelihood(by_row, len(y), rest + total, is_inexact)

    def _by_row(self, extras: Sequence[Any]) -> Any:
        """A distribution with the rows' support and trials."""
        trials = [] if self.trials is None else [self.trials]
        return self.family.distribution(0.0, *extras, *trials)

    def suited_to(self, responses: np.ndarray) -> "MixedModel":
        """The same model, in a form that is accurate for each of (count, row) responses."""
        if self.sums is None:
            return self
        with np.errstate(all="ignore"):
            sums = suited_to(self.sums, self._whitened(responses), *self._whitened_design())
        return replace(self, sums=sums)

    def _correlation_root(self, grouping: Grouping, inputs: Mapping[str, Any]) -> Any:
        blocks = []
        for column in grouping.columns:
            columns = next((block for block in grouping.correlated if column in block), (column,))
            if len(columns) == 1:
                blocks.append(np.ones((1, 1)))
            elif column == columns[0]:
                site = correlation_site(grouping, columns)
                blocks.append(
                    _sample_correlations(
                        grouping, columns, self.priors[site].make(inputs).concentration
                    )
                )
        return blocks[0] if len(blocks) == 1 else block_diag(*blocks)

    def _observe_collapsed(
        self, sums: CrossProducts, y: Any, b: Any, roots: list, sigma: Any
    ) -> None:
        pairs = list(zip(self.groupings, roots, strict=True))
        count = len(pairs) if sums.num_integrated else 1
        explicit = [_sample_effects(grouping, root).ravel() for grouping, root in pairs[count:]]
        integrated = [(root, len(grouping.factor.levels)) for grouping, root in pairs[:count]]
        log: Any = np.log if y is self.y else jnp.log
        errors = np.ones(1) if self.recording.errors is None else self.recording.errors
        # An array, so that other data of this shape do not compile again.
        log_jacobian = -log(y if self.family.logs_response else errors).sum(keepdims=True)
        parameters = jnp.concatenate([*explicit, b]), integrated, sigma, jnp.sum(log_jacobian)
        marginal: Collapsed | Orthogonal
        if sums.decomposition is not None:
            marginal = Orthogonal(sums.decomposition, self._whitened(y), *parameters)
        else:
            if y is not self.y:
                sums = with_response(sums, self._whitened(y), *self._whitened_design())
            marginal = Collapsed(sums, *parameters)
        numpyro.sample(self.response, marginal, obs=y)
        if pairs:
            first, others = marginal.draw_effects(
                key_from(jnp.concatenate([b, *map(jnp.ravel, roots), sigma[None]]))
            )
            flat, start = jnp.append(first.ravel(), others), 0
            for grouping, _ in pairs[:count]:
                effects, start = flat[start : start + grouping.size], start + grouping.size
                numpyro.deterministic(
                    f"r_{grouping.name}", effects.reshape(-1, len(grouping.columns))
                )


def _predict(own: MixedModel | Predictor, b: Any, roots: Sequence[Any], rows: Any) -> Any:
    """A linear predictor in some rows."""
    eta = own.offset[rows] + own.fixed[rows] @ b
    for grouping, root in zip(own.groupings, roots, strict=True):
        effects = _sample_effects(grouping, root)
        for index, column in enumerate(grouping.columns.values()):
            eta += column[rows] * effects[:, index][grouping.factor.codes[rows]]
    return eta


def _sample_effects(grouping: Grouping, root: Any) -> Any:
    shape = len(grouping.factor.levels), len(grouping.columns)
    z = numpyro.sample(f"z_{grouping.label}", dist.Normal().expand(shape).to_event(2))
    return numpyro.deterministic(f"r_{grouping.label}", z @ root.T)


def _sample_correlations(grouping: Grouping, columns: Sequence[str], concentration: Any) -> Any:
    """The Cholesky factor of an LKJ matrix."""
    site = correlation_site(grouping, columns)
    if len(columns) == 2:
        rho = numpyro.sample(site, Correlation(concentration))
        return np.diag([1.0, 0]) + rho * np.eye(2, k=-1) + jnp.sqrt(1 - rho**2) * np.diag([0, 1.0])
    root = numpyro.sample(site, dist.LKJCholesky(len(columns), concentration))
    matrix = root @ root.T
    for (i, first), (j, second) in itertools.combinations(enumerate(columns), 2):
        numpyro.deterministic(correlation_site(grouping, (first, second)), matrix[i, j])
    return root
