"""The NumPyro function of a mixed model."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.linalg import block_diag

from jaxbf._formula.design import Grouping
from jaxbf._formula.likelihood.collapsed import Collapsed, CrossProducts, suited_to, with_response
from jaxbf._formula.likelihood.families import Family, to_logit
from jaxbf._formula.likelihood.layout import Computed, Layout, lay_out
from jaxbf._formula.likelihood.orthogonal import Orthogonal
from jaxbf._formula.likelihood.quadrature import Levels, distinct_levels, integrate
from jaxbf._formula.priors import Prior
from jaxbf._model.distributions import Correlation, key_from

# With more parameters, chains would have to run on the dearer density of quadrature.
_MAX_WEIGHED = 24
# Drawing the effects takes so much fewer evaluations than chains that each may cost this much more.
_ROWS_PER_PRODUCT = 2


def correlation_site(grouping: Grouping, columns: Sequence[str]) -> str:
    """The site of an LKJ matrix: its one correlation, or else its Cholesky factor."""
    return "__".join([f"{'cor' if len(columns) == 2 else 'L'}_{grouping.name}", *columns])


@dataclass(frozen=True, eq=False)
class MixedModel:
    """Data and priors. Calling it with the priors' inputs runs the model.

    An input named like the ``response`` takes the place of ``y``.

    Attributes
    ----------
    fixed : (row, coefficient)
        Centred by ``centres`` if ``coefficients`` has an ``Intercept``.
    groupings
        The largest first.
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

        b = jnp.array([sample(name) for name in self.coefficients], float)
        if "Intercept" in self.coefficients:
            numpyro.deterministic("b_Intercept", b[0] - self.centres @ b)
        roots = [
            jnp.stack([sample(site) for site in g.scales])[:, None]
            * self._correlation_root(g, inputs)
            for g in self.groupings
        ]
        extras = [sample(name) for name in self.family.extras]
        y = inputs.get(self.response, self.y)
        if self.sums is not None:
            self._observe_collapsed(self.sums, y, b, roots, *extras)
            return
        if self.layout is not None:
            numpyro.sample(self.response, self._laid_out(self.layout, y, b, roots, extras), obs=y)
            return
        eta = self.offset + self.fixed @ b
        for grouping, root in zip(self.groupings, roots, strict=True):
            effects = _sample_effects(grouping, root)
            for index, column in enumerate(grouping.columns.values()):
                eta += column * effects[:, index][grouping.factor.codes]
        numpyro.sample(self.response, self._distribution(eta, extras), obs=y)

    def integrated(self, has_own_data: bool, rule: int) -> "MixedModel":
        """The same model, with its group effects integrated by quadrature if that is quicker."""
        if self.layout is None or self.family.merging is None or len(self.priors) > _MAX_WEIGHED:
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
        return replace(
            self, sums=None, layout=lay_out(self.fixed, self.offset, self.groupings, False)
        )

    def _distribution(self, eta: Any, extras: Sequence[Any]) -> Any:
        trials = [] if self.trials is None else [self.trials]
        return self.family.distribution(to_logit(eta, self.link), *extras, *trials)

    @property
    def _trials(self) -> np.ndarray:
        return np.ones(len(self.y)) if self.trials is None else self.trials

    def _sums(self, layout: Layout, y: Any) -> list[Any]:
        return [layout.add_up(y), layout.add_up(self._trials)]

    def _laid_out(self, layout: Layout, y: Any, b: Any, roots: list, extras: list) -> Computed:
        by_row, merging, levels = self._distribution(0.0, extras), self.family.merging, self.levels
        pairs = [] if levels else zip(self.groupings, roots, strict=True)
        eta = (levels.layout if levels else layout).predictor(
            b, [_sample_effects(*pair) for pair in pairs]
        )
        if merging is None:
            # An empty place gets the first response, whose density is finite if the model's is.
            padded = layout.add_up(y) + (layout.counts == 0) * y[0]
            terms = jnp.where(
                layout.counts > 0, self._distribution(eta, extras).log_prob(padded), 0
            )
            return Computed(by_row, len(y), jnp.sum(terms))
        sums = [x[:, levels.numbers] if levels else x for x in self._sums(layout, y)]

        def place_fn(eta: Any) -> Any:
            return merging.of_sums(to_logit(eta, self.link), *sums, *extras)

        rest = merging.of_rows(y, self._trials, *extras)
        if levels is None:
            return Computed(by_row, len(y), rest + jnp.sum(place_fn(eta)))
        loadings = jnp.tensordot(roots[0].T, levels.layout.columns[0], 1)
        total, is_inexact = integrate(place_fn, eta, loadings, levels)
        return Computed(by_row, len(y), rest + total, is_inexact)

    def suited_to(self, responses: np.ndarray) -> "MixedModel":
        """The same model, in a form that is accurate for each of (count, row) responses."""
        if self.sums is None:
            return self
        with np.errstate(all="ignore"):
            linked = (np.log(responses) if self.family.logs_response else responses) - self.offset
            return replace(self, sums=suited_to(self.sums, linked, self.fixed, self.groupings))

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
        linked = log(y) if self.family.logs_response else y
        # An array, so that other data of this shape do not compile again.
        log_jacobian = -linked.sum(keepdims=True) if self.family.logs_response else np.zeros(1)
        parameters = jnp.concatenate([*explicit, b]), integrated, sigma, jnp.sum(log_jacobian)
        marginal: Collapsed | Orthogonal
        if sums.decomposition is not None:
            marginal = Orthogonal(sums.decomposition, linked - self.offset, *parameters)
        else:
            if y is not self.y:
                sums = with_response(sums, linked - self.offset, self.fixed, self.groupings)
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


def _sample_effects(grouping: Grouping, root: Any) -> Any:
    shape = len(grouping.factor.levels), len(grouping.columns)
    z = numpyro.sample(f"z_{grouping.name}", dist.Normal().expand(shape).to_event(2))
    return numpyro.deterministic(f"r_{grouping.name}", z @ root.T)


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
