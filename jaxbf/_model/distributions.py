"""The distributions and transforms that jaxbf puts into a user's model."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax.scipy.special import gammaln
from numpyro.distributions import constraints
from numpyro.distributions.batch_util import promote_batch_shape
from numpyro.distributions.transforms import Transform, biject_to

from jaxbf.core._namespace import wrap_key

LOCATION_SCALE = (dist.Normal, dist.StudentT, dist.Cauchy, dist.Laplace, dist.Logistic)
OUTSIDE = -1e60
"""No log density is above this where a condition on the parameters fails."""


def is_inside(log_density: Any) -> Any:
    """Whether log densities are finite, and not of points `OUTSIDE`."""
    return (log_density > OUTSIDE / 2) & (log_density < np.inf)


class Flat(dist.Distribution):
    """A flat density that says where to start, for a site whose density is given elsewhere.

    It ``is_bounded`` if the model maps some of its entries to an interval or a half-line.
    """

    support = constraints.real
    pytree_data_fields = ("loc", "scale")
    pytree_aux_fields = ("is_bounded",)

    def __init__(self, loc: Any, scale: Any = 5.0, is_bounded: bool = False) -> None:
        self.loc, self.scale, self.is_bounded = loc, scale, is_bounded
        super().__init__(batch_shape=loc.shape)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return jnp.zeros(jnp.shape(value))


class Precomputed(dist.Distribution):
    """A distribution whose log density at its one observed value is computed when it is made."""

    _log_prob: Any

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        return self._log_prob


class RegionTerm(Precomputed):
    """A term of the log prior under a condition, perhaps in place of the prior ``base_dist``."""

    support = constraints.real
    pytree_data_fields = ("base_dist",)

    def __init__(self, log_prob: Any, prior: Any = None, shape: tuple[int, ...] = ()) -> None:
        # A model counts as having steps if the leaves of its distributions do.
        self.base_dist, self._log_prob = log_prob if prior is None else prior, log_prob
        super().__init__(event_shape=shape, validate_args=False)


class Correlate(Transform):
    """``loc + root @ x``, with any batch of lower-triangular roots."""

    domain = codomain = constraints.real_vector

    def __init__(self, loc: Any, root: Any) -> None:
        self.loc, self.root = loc, root

    def __call__(self, x: Any) -> Any:
        return self.loc + jnp.einsum("...ij,...j->...i", self.root, x)

    def _inverse(self, y: Any) -> Any:
        return jnp.einsum("...ij,...j->...i", jnp.linalg.inv(self.root), y - self.loc)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        log_diagonal = jnp.log(jnp.diagonal(self.root, axis1=-2, axis2=-1))
        return jnp.broadcast_to(log_diagonal, x.shape).sum(axis=-1)

    def tree_flatten(self) -> Any:
        return (self.loc, self.root), (("loc", "root"), {})


class Accumulate(Transform):
    """``scale * cumsum(x)``: a random walk, from its standardised steps."""

    domain = codomain = constraints.real_vector

    def __init__(self, scale: Any) -> None:
        self.scale = scale

    def __call__(self, x: Any) -> Any:
        return jnp.expand_dims(self.scale, -1) * jnp.cumsum(x, axis=-1)

    def _inverse(self, y: Any) -> Any:
        return jnp.diff(y, prepend=0.0) / jnp.expand_dims(self.scale, -1)

    def log_abs_det_jacobian(self, x: Any, y: Any, intermediates: Any = None) -> Any:
        return jnp.broadcast_to(x.shape[-1] * jnp.log(self.scale), x.shape[:-1])

    def tree_flatten(self) -> Any:
        return (self.scale,), (("scale",), {})


def _tighter(pick: Any, *bounds: Any) -> Any:
    """The ``max`` or the ``min`` of those of two bounds that are not ``None``."""
    given = [bound for bound in bounds if bound is not None]
    if all(isinstance(bound, int | float) for bound in given) or len(given) < 2:
        return pick(given, default=None)
    return (jnp.maximum if pick is max else jnp.minimum)(*given)


class Restricted(dist.Distribution):
    """A scalar distribution cut to an interval and renormalised. ``None`` leaves a side open."""

    pytree_data_fields = ("base_dist", "low", "high")
    base_dist: Any
    low: Any
    high: Any

    def __init__(self, base_dist: Any, low: Any, high: Any, validate_args: bool = True) -> None:
        if isinstance(base_dist, Restricted):
            low, high = _tighter(max, low, base_dist.low), _tighter(min, high, base_dist.high)
            base_dist = base_dist.base_dist
        self.base_dist, self.low, self.high = base_dist, low, high
        shapes = [jnp.shape(bound) for bound in (low, high) if bound is not None]
        super().__init__(jnp.broadcast_shapes(base_dist.batch_shape, *shapes))
        self._validate_args = validate_args

    def _bounds(self) -> tuple[Any, Any]:
        support = self.base_dist.support
        return (
            _tighter(max, self.low, getattr(support, "lower_bound", None)),
            _tighter(min, self.high, getattr(support, "upper_bound", None)),
        )

    @property
    def support(self) -> Any:
        low, high = self._bounds()
        if low is None or high is None:
            return (
                constraints.less_than_eq(high) if low is None else constraints.greater_than_eq(low)
            )
        return constraints.interval(low, high)

    @property
    def mass(self) -> Any:
        """The base's probability of the interval, or 0 where rounding would decide it."""
        base, (low, high) = self.base_dist, self._bounds()
        cut = [low if high is None else high, getattr(base, "loc", None)]
        halved = (
            (low is None) != (high is None)
            and all(isinstance(x, int | float) for x in cut)
            and cut[0] == cut[1]
        )
        if halved and isinstance(base, LOCATION_SCALE):
            # The common case, in which a distribution function would be compiled for nothing.
            return 0.5

        def below(bound: Any, default: float) -> Any:
            return default if bound is None else base.cdf(bound)

        # An open side is not evaluated: at the base's own bound the slope can be infinite.
        under = below(self.low if self.low is None else low, 0.0)
        upto = below(self.high if self.high is None else high, 1.0)
        if isinstance(base, LOCATION_SCALE) and low is not None:
            # An upper tail is accurate only as the mirror image of a lower one.
            mirrored = (
                below(None if high is None else 2 * base.loc - high, 0.0),
                base.cdf(2 * base.loc - low),
            )
            under, upto = (
                jnp.where(low > base.loc, *pair)
                for pair in zip(mirrored, (under, upto), strict=True)
            )
        return jnp.where(upto - under > 1e-10 * upto, upto - under, 0.0)

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        """By bisection, since few distributions have an inverse distribution function."""
        level = self.mass * jax.random.uniform(key, (*sample_shape, *self.batch_shape))
        transform = biject_to(self.support)

        def halve(index: Any, middle: Any) -> Any:
            value = transform(jnp.sinh(middle))
            below = Restricted(self.base_dist, self.low, value).mass < level
            is_rising = self._bounds()[0] is not None
            return middle + jnp.where(below == is_rising, 3.0, -3.0) * 0.5**index

        return transform(jnp.sinh(jax.lax.fori_loop(0, 56, halve, jnp.zeros_like(level))))

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        mass = self.mass
        possible = (mass > 0) & (self.support(value) if self._validate_args else True)
        return jnp.where(possible, self.base_dist.log_prob(value) - jnp.log(mass), -jnp.inf)


@promote_batch_shape.register
def _stack_restricted(fn: Restricted) -> Restricted:
    """Line the arguments up again after ``scan`` has stacked each of them."""
    lead = max(map(jnp.ndim, jax.tree.leaves(fn))) - len(fn.batch_shape)

    def line_up(leaf: Any) -> Any:
        missing = lead + len(fn.batch_shape) - jnp.ndim(leaf)
        return jnp.expand_dims(leaf, tuple(range(lead, lead + missing))) if lead else leaf

    stacked = jax.tree.map(line_up, fn)
    return Restricted(promote_batch_shape(stacked.base_dist), stacked.low, stacked.high)


class Correlation(dist.Distribution):
    """The one correlation of a 2 x 2 LKJ matrix, which compiles far faster than the matrix."""

    arg_constraints: ClassVar = {"concentration": constraints.positive}
    support = constraints.interval(-1.0, 1.0)

    def __init__(self, concentration: Any) -> None:
        self.concentration = concentration
        super().__init__(batch_shape=(), validate_args=False)

    def log_prob(self, value: Any, intermediates: Any = None) -> Any:
        eta = self.concentration
        # A constant is worked out now, since the gamma function is slow to compile.
        log_gamma = math.lgamma if isinstance(eta, float) else gammaln
        constant = log_gamma(eta + 0.5) - log_gamma(eta) - math.log(math.pi) / 2
        return (eta - 1) * jnp.log(jnp.maximum(1 - value**2, 1e-300)) + constant

    def sample(self, key: Any, sample_shape: tuple[int, ...] = ()) -> Any:
        return 2 * dist.Beta(self.concentration, self.concentration).sample(key, sample_shape) - 1

    def cdf(self, value: Any) -> Any:
        return dist.Beta(self.concentration, self.concentration).cdf((value + 1) / 2)


def key_from(values: Any) -> Any:
    """A random key from the bits of some parameter values, for drawing what was summed out."""
    bits = jax.lax.bitcast_convert_type(jnp.sum(values), jnp.uint32)
    return wrap_key(bits)


@contextmanager
def validating() -> Iterator[None]:
    """NumPyro's validation, by which alone some densities are zero outside their support.

    From version 0.23 it also refuses a base that is wider than a transform's domain, however little
    mass lies outside. That is left out, since `domains` measures the mass and names the remedy.
    """
    own_fn = dist.TransformedDistribution.validate_args
    dist.TransformedDistribution.validate_args = dist.Distribution.validate_args
    try:
        with numpyro.validation_enabled(True):
            yield
    finally:
        dist.TransformedDistribution.validate_args = own_fn
