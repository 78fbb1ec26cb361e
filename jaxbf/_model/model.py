"""A NumPyro function with its inputs."""

import copy
import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.primitives import Messenger

from jaxbf._errors import ModelError, misspelt, suggest
from jaxbf._model import inputs as inputs_module
from jaxbf._model.arguments import call_by_name, name_arguments
from jaxbf._model.carries import narrow_kind, wide_loops
from jaxbf._model.density import Call, find_sites
from jaxbf._model.distributions import validating
from jaxbf._model.expressions import Expression
from jaxbf._model.handling import Run
from jaxbf._model.hypotheses import (
    read_interval,
    require_plain_bounds,
    require_separable,
    require_sites,
)
from jaxbf._model.inputs import Role, is_number, tidy
from jaxbf._model.knowledge import Knowledge
from jaxbf._model.lineage import ancestors, trace_parents
from jaxbf._model.log_density import LogDensity
from jaxbf._model.regions.conditions import names_in, parse_condition
from jaxbf._model.regions.placing import REGION, Region
from jaxbf._model.regions.planning import plan_region, sign_of
from jaxbf._model.sites import Site, this_step
from jaxbf._model.validity import require_declarable
from jaxbf._model.wording import brief, listed, name_priors
from jaxbf._processes import require_own_backend

Result = TypeVar("Result")


class Model(Knowledge):
    """A NumPyro model with its inputs: data, prior parameters and anything else that it takes.

    Every argument is bound to its name, defaulted ones too, and any of them can be a key of a
    grid. Arrays are copied. A model never changes: its methods return new ones.

    Parameters
    ----------
    fn
        A NumPyro model function, unchanged.
    *args, **kwargs
        Its arguments.
    """

    def __init__(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        if not callable(fn):
            raise ModelError(f"Model takes a NumPyro model function first, but got {fn!r}.")
        self.fn = fn
        # A handler that is used as a decorator hides the function's name and arguments.
        while isinstance(fn, Messenger) and fn.fn is not None:
            fn = fn.fn
        self._signature = inspect.signature(fn)
        self._name = getattr(getattr(fn, "func", fn), "__name__", "model").strip("<>")
        self._notes: tuple[str, ...] = ()
        self._earlier_notes: tuple[str, ...] = ()
        self._restricted: dict[str, Any] = {}
        self._conditions: tuple[Expression, ...] = ()
        self.region: Region | None = None
        self._case: int | None = None
        self._hidden: frozenset[str] = frozenset()
        self._fixed: dict[str, np.ndarray] = {}
        self._non_centred: frozenset[str] = frozenset()
        self._declared: frozenset[str] = frozenset()
        self._improper: frozenset[str] = frozenset()
        self._reshaped: frozenset[str] = frozenset()
        self._dropped: frozenset[str] = frozenset()
        self._derived: frozenset[str] = frozenset()
        self._traces_inputs = True
        values = name_arguments(self._name, self._signature, args, kwargs)
        self._inputs = {name: tidy(value) for name, value in values.items()}

    @classmethod
    def from_log_density(cls, fn: Callable[[Any], Any], initial_position: Any) -> "Model":
        """A model whose marginal likelihood is the integral of ``exp(fn)`` over real space.

        You vouch for the normalisation: ``fn`` must keep every constant and Jacobian.

        Parameters
        ----------
        fn
            A JAX function from a position to a scalar.
        initial_position
            A point where ``fn`` is finite: an array (the site ``"x"``), or a dictionary or other
            pytree of arrays (a site for each). Chains start scattered around it.
        """
        leaves, structure = jax.tree.flatten_with_path(tidy(initial_position))
        if not leaves or not all(is_number(leaf) and np.isfinite(leaf).all() for _, leaf in leaves):
            raise ModelError(
                f"initial_position must hold finite numbers, but is {initial_position!r}."
            )
        names = [
            jax.tree_util.keystr(path, simple=True, separator=".") or "x" for path, _ in leaves
        ]

        starts = {name: x.astype(float) for name, (_, x) in zip(names, leaves, strict=True)}
        model = cls(LogDensity(fn, starts, structure))
        model._name = getattr(fn, "__name__", "log density").strip("<>")
        return model

    @property
    def name(self) -> str:
        """The name in printed results: the function's, with what is fixed or restricted."""
        notes = ", ".join(self._notes)
        return f"{self._name} ({notes})" if notes else self._name

    @property
    def inputs(self) -> Mapping[str, Any]:
        """The inputs by name."""
        return MappingProxyType(self._inputs)

    @property
    def fixed(self) -> Mapping[str, np.ndarray]:
        """The fixed sites and their values."""
        return MappingProxyType(self._fixed)

    @property
    def origin(self) -> object:
        """Internal: what is the same object in all models that are derived from one."""
        return self.fn

    def named(self, text: str) -> Self:
        """The same model under another name in printed results."""
        earlier = (*self._earlier_notes, *self._notes)
        return self._replace(_name=str(text), _notes=(), _earlier_notes=earlier)

    def with_inputs(self, /, **values: Any) -> Self:
        """The same model with other values for some inputs."""
        for name in values:
            if name not in self._inputs:
                raise ModelError(
                    f"{self.name} has no input {name!r}. {suggest(name, self._inputs)}"
                )
        changed = self._replace(_inputs=self._inputs | {k: tidy(v) for k, v in values.items()})
        signs = self.region.signs if self.region else {}
        is_turned = any(sign_of(changed._inputs[name]) != sign for name, sign in signs.items())
        return changed._replanned() if is_turned else changed

    def fix(self, /, **sites: Any) -> Self:
        """The nested model in which these sites are constants, and their prior terms are gone.

        Every other prior stays as it is. One number fixes all entries of a site. A
        deterministic site is refused, unless all that it is computed from acts through it alone.
        """
        values = {name: tidy(value) for name, value in sites.items()}
        for name, value in values.items():
            if not is_number(value) or not np.isfinite(value).all():
                raise ModelError(f"fix({name}={sites[name]!r}): give finite numbers.")
        fixed = self._fixed | {name: value.astype(float) for name, value in values.items()}
        notes = [f"{name}={brief(value)}" for name, value in values.items()]
        nested = self._derive(notes, _fixed=fixed)
        if nested._derived.intersection(values):
            with jax.enable_x64(True):
                whole = nested.unconditioned()
                after = whole.parents()
                for name in nested._derived.intersection(values):
                    loose = whole._replace(_fixed={k: v for k, v in fixed.items() if k != name})
                    require_separable(name, loose.parents(), after, nested._derived)
        return nested

    def restrict(self, condition: str | None = None, /, **sites: tuple[Any, Any]) -> Self:
        """The model with its prior cut to a region, and renormalised.

        Parameters
        ----------
        condition
            Such as ``"a < b < c"``, ``"abs(effect) > width"`` or ``"theta[0] = theta[1]"``: the
            region of the joint prior. It may name sites, deterministic sites and inputs, and any
            other name becomes an input, which a grid or `with_inputs` then supplies. ``&``, ``|``
            and ``!`` are and, or and not. An equality must be linear, and conditions the prior.
        **sites
            For each site, ``(low, high)``. ``None`` or an infinity leaves a side open, and a string
            names an input. A prior is renormalised given its parents, entry by entry, as NumPyro's
            truncated distributions are.
        """
        if condition is not None:
            return (self.restrict(**sites) if sites else self)._condition(condition)
        restricted, notes = dict(self._restricted), []
        added: dict[str, np.ndarray] = {}
        for name, interval in sites.items():
            low, high = restricted[name] = read_interval(name, interval)
            if name in self._restricted or name in self._fixed:
                raise ModelError(
                    f"{name!r} is already fixed or restricted. Start from the model in which it is "
                    "free."
                )
            added |= {
                b: np.array(np.nan)
                for b in (low, high)
                if isinstance(b, str) and b not in self._inputs
            }
            terms = [
                b if isinstance(b, str) else brief(b) for b in (low, name, high) if b is not None
            ]
            notes.append(f"{name} > {terms[0]}" if high is None else " < ".join(terms))
        hidden = self._hidden | set(added)
        return self._derive(
            notes, _restricted=restricted, _inputs=self._inputs | added, _hidden=hidden
        )

    def _condition(self, text: str) -> Self:
        condition = parse_condition(text)
        with jax.enable_x64(True):
            known = self.unconditioned().read_sites(
                lambda found, _: [name for name, site in found.items() if site["type"] != "plate"]
            )
        names = [name for name in names_in(condition) if name not in {*known, *self._inputs}]
        # A new name is taken for a bound, unless it is more likely to be a misspelt site.
        for name in (name for name in names if misspelt(name, known)):
            raise ModelError(f"The model has no site or input {name!r}. {suggest(name, known)}")
        for name in self._fixed.keys() & set(names_in(condition)):
            raise ModelError(
                f"{name!r} is already fixed. Start from the model in which it is free, or write "
                "its value in the condition."
            )
        return self._derive(
            [" ".join(condition.text.split())],
            _conditions=(*self._conditions, condition),
            _inputs=self._inputs | {name: np.array(np.nan) for name in names},
            _hidden=self._hidden | set(names),
        )

    def require_bounds(self, supplied: Collection[str]) -> None:
        """Internal: raise if a condition names something that has no value, nor gets one."""
        for name in self.region.signs if self.region else ():
            if name not in supplied and np.isnan(self._inputs[name]).all():
                raise ModelError(
                    f"The condition of {self.name} uses {name!r}, which is not a site and has no "
                    f"value. Correct the name, or give it one with .with_inputs({name}=...) or in "
                    "a grid."
                )

    def without(self, *terms: str) -> Self:
        """For a formula: the model with every coefficient of these fixed terms at 0.

        Group-level terms are kept.
        """
        raise self._lacks_terms()

    def as_prior(self, *factors: str) -> Self:
        """The model with these factors, or observed sites, counted as part of its prior.

        The prior is renormalised: its mass is estimated too, and its error joins the result's.
        """
        self._require_declarable(factors, ())
        return self._derive([], _declared=self._declared | set(factors))

    def allow_improper(self, *sites: str) -> Self:
        """The model with improper priors allowed on these nuisance sites.

        Their arbitrary constant cancels only against a model with the same prior on the same
        sites, so results give the ratio and no marginal likelihood.
        """
        self._require_declarable((), sites)
        return self._derive([], _improper=self._improper | set(sites))

    def _require_declarable(self, factors: Sequence[str], flat: Sequence[str]) -> None:
        if not all(isinstance(name, str) for name in (*factors, *flat)):
            raise ModelError(f"Give each site's name as an argument, not {(*factors, *flat)!r}.")
        with jax.enable_x64(True):
            whole = self.unconditioned()
            whole.read_sites(lambda found, _: require_declarable(found, factors, flat))

    def _derive(self, notes: Sequence[str], **fields: Any) -> Self:
        derived = self._replace(_notes=(*self._notes, *notes), region=None, **fields)

        def check(found: dict[str, Site], run: Run) -> frozenset[str]:
            require_sites(run, found)
            require_plain_bounds(derived._restricted, found)
            return frozenset(n for n, site in found.items() if site["type"] == "deterministic")

        with jax.enable_x64(True):
            derived._derived = derived.read_sites(check)
            if derived._declared:
                parents = derived.parents()
                derived._reshaped = ancestors(parents, derived._declared)
                # A factor of fixed sites alone is their prior term, and goes with it.
                derived._dropped = frozenset(n for n in derived._declared if not parents[n])
        return derived._replanned()

    def _replanned(self) -> Self:
        if not self._conditions:
            return self
        with jax.enable_x64(True):
            region = plan_region(self._replace(region=None), self._conditions)
        return self._replace(region=region and region.only(self._case))

    @property
    def _factors(self) -> frozenset[str]:
        return self._declared.union([REGION, *self.region.charts] if self.region else [])

    @property
    def declared(self) -> frozenset[str]:
        """Internal: the factors of the prior that bear on a free site."""
        return self._factors - self._dropped

    @property
    def conditions(self) -> tuple[str, ...]:
        """Internal: the conditions of `restrict`, as text."""
        return tuple(" ".join(own.text.split()) for own in self._conditions)

    def cases(self) -> list[Self]:
        """Internal: a model for each piece of its region, if none of them can be empty."""
        region = self.region
        if not (region and region.can_split):
            return [self]
        return [self._replace(_case=at, region=region.only(at)) for at in range(len(region.cases))]

    def all_cases(self) -> Self:
        """Internal: the model that this is one of the `cases` of."""
        return self if self._case is None else self._replace(_case=None)._replanned()

    def unconditioned(self) -> Self:
        """Internal: the model without those conditions."""
        return self._replace(_conditions=(), region=None) if self._conditions else self

    @property
    def improper(self) -> frozenset[str]:
        """Internal: the free sites whose improper prior is allowed."""
        return self._improper.difference(self._fixed)

    def parents(self) -> dict[str, frozenset[str]]:
        """Internal: for each site, the free sites that its density or its value reads."""
        return self.traced(trace_parents, purpose="parents")[0]

    def keeping(self, sites: Iterable[str]) -> Self:
        """Internal: the product of these sites' densities alone."""
        return self._replace(_dropped=frozenset(self.parents()) - set(sites))

    @property
    def restricted(self) -> Mapping[str, Any]:
        """Internal: the restricted sites and their intervals."""
        return self._restricted

    def data_input(self, site: str) -> str:
        """Internal: the name of the input that `observing` adds for a site."""
        return f"data of {site}"

    def observing(self, data: Mapping[str, np.ndarray]) -> Self:
        """Internal: the model with new inputs that take the place of these sites' data."""
        added = {self.data_input(site): values for site, values in data.items()}
        return self._replace(_inputs=self._inputs | added, _hidden=self._hidden | set(added))

    def expanded(self, centred: Collection[str]) -> Self:
        """Internal: the same model, with all its group effects as standard normal parameters."""
        return self.non_centring(centred) if centred else self

    @property
    def rows(self) -> Any:
        """Internal: what `for_rows` takes, to give another model this one's design."""
        return {name: own for name, own in self._inputs.items() if name not in self._hidden}

    def for_rows(self, data: Any) -> Self:
        """Internal: the same model of another design, only to be simulated."""
        if not isinstance(data, Mapping):
            raise ModelError(
                f"{self.name} takes data as a dictionary of inputs, and not as "
                f"{type(data).__name__}."
            )
        return self.with_inputs(**data)

    def with_dataset(self, dataset: Any) -> Self:
        """Internal: the model of one of `sensitivity`'s data sets."""
        if not isinstance(dataset, Mapping):
            raise ModelError(
                f"{self.name} takes each data set as a dictionary of inputs, and not as "
                f"{type(dataset).__name__}."
            )
        return self.with_inputs(**{k: value for k, value in dataset.items() if k in self._inputs})

    def untraced(self) -> Self:
        """Internal: the same model, which is handed its inputs as plain numbers and arrays."""
        return self._replace(_traces_inputs=False)

    def non_centring(self, sites: Iterable[str]) -> Self:
        """Internal: the same model, with these sites sampled as offsets in units of their scale."""
        changed = self._replace(_non_centred=self._non_centred | set(sites))
        return changed._replanned()

    def describe_priors(self) -> dict[str, str]:
        """Internal: each parameter's prior, or its fixed value, as text."""
        texts = self.unconditioned()._name_priors()
        with jax.enable_x64(True):
            parents = self.parents() if self.declared else {}
        cut = {*self.region.charts, *parents.get(REGION, ())} if self.region else set()
        for name in texts:
            if factors := sorted(f for f in self._declared if name in parents.get(f, ())):
                texts[name] += f", multiplied by {listed(map(repr, factors))} and renormalised"
            texts[name] += f", given {' and '.join(self.conditions)}" * (name in cut)
        return texts | {k: f"fixed at {brief(v)}" for k, v in self._fixed.items()}

    def _name_priors(self) -> dict[str, str]:
        model = self._replace(_non_centred=frozenset())
        try:
            return model.untraced().read_sites(lambda found, _: name_priors(found))
        except ModelError:
            # Such as 2.0 for the size of a plate, which runs only once it is made an integer.
            return model.read_sites(lambda found, _: name_priors(found))

    def is_null_of(
        self, other: "Model", switchable: Collection[str], varied: Collection[str]
    ) -> bool:
        """Internal: whether this is the other with more of these sites fixed, or inputs varied."""

        def essence(model: Model) -> Any:
            fields = vars(model) | {
                "_name": None,
                "_notes": None,
                "_earlier_notes": None,
                "_derived": None,
                "_fixed": {k: id(v) for k, v in model._fixed.items() if k not in switchable},
                "_inputs": {k: id(v) for k, v in model._inputs.items() if k not in varied},
            }
            return {k: v if isinstance(v, dict | frozenset) else id(v) for k, v in fields.items()}

        # A site that the other fixes has not had its prior looked at.
        is_nested = self._fixed.keys() >= other._fixed.keys()
        return (
            is_nested and not (self._factors or self._improper) and essence(self) == essence(other)
        )

    def read_sites(self, read_fn: Callable[[dict, Run], Result]) -> Result:
        """Internal: ``read_fn(sites, run)`` on an abstract run of the model."""
        return self.traced(lambda call, args: find_sites(call, args, read_fn), purpose="sites")[0]

    def traced(
        self,
        trace_fn: Callable[[Call, list[np.ndarray]], Result],
        columns: Mapping[str, np.ndarray] = MappingProxyType({}),
        purpose: str = "density",
    ) -> tuple[Result, dict[str, int]]:
        """Internal: ``trace_fn(call, args)`` with every input traced that can be.

        ``columns`` are the values that some inputs will take. Also returns the position in
        ``args`` of each input that is one traced array.
        """
        require_own_backend()
        names, leaves, rebuild = inputs_module.flatten(self._inputs)
        whole = [
            inputs_module.is_whole(columns.get(n, x)) for n, x in zip(names, leaves, strict=True)
        ]

        def attempt(roles: tuple[Role, ...]) -> tuple[Result, dict[str, int]]:
            values = list(map(inputs_module.cast, leaves, roles))
            traced = [position for position, role in enumerate(roles) if role <= Role.INTEGER]

            def call(args: Sequence[Any]) -> Run:
                given = dict(zip(traced, args, strict=True))
                arguments = rebuild([given.get(at, value) for at, value in enumerate(values)])
                fixed = {name: value.copy() for name, value in self._fixed.items()}
                restricted: Any = {
                    name: tuple(arguments.get(bound, bound) for bound in interval)
                    for name, interval in self._restricted.items()
                }

                def observe_fn(site: Site) -> Any:
                    if (name := self.data_input(site["name"])) not in self._hidden:
                        return None
                    return this_step(site, jnp.asarray(arguments[name]), jnp.ndim(site["value"]))

                roles = self._factors, self._improper | self._reshaped, self._dropped, observe_fn
                run = Run(
                    lambda: self._call(arguments),
                    fixed,
                    self._non_centred,
                    restricted,
                    *roles,
                    not self.is_always_defined,
                )
                if self.region is None:
                    return run
                return run._replace(place_fn=functools.partial(self.region.place, run, arguments))

            with validating():
                args = [values[position] for position in traced]
                try:
                    result = trace_fn(call, args)
                except TypeError as error:
                    if not narrow_kind(error):
                        raise
                    with wide_loops():
                        result = trace_fn(call, args)
            return result, {names[position]: slot for slot, position in enumerate(traced)}

        identity = (getattr(self.fn, "__code__", id(self.fn)), tuple(names), purpose)
        try:
            if not self._traces_inputs:
                return attempt((Role.AS_GIVEN,) * len(leaves))
            return inputs_module.with_best_roles(attempt, leaves, whole, identity)
        except ModelError:
            raise
        except Exception as error:
            hint = ""
            if kind := narrow_kind(error):
                hint = (
                    f" jaxbf computes in 64 bits, and the model holds an array of {kind}32: make "
                    f"it inside the model with dtype={kind}, or cast it with .astype({kind})."
                )
            raise ModelError(
                f"{Model.__repr__(self)} cannot be run on these inputs. {type(error).__name__}: "
                f"{error}{hint}"
            ) from error

    def _call(self, values: dict[str, Any]) -> Any:
        values = {name: value for name, value in values.items() if name not in self._hidden}
        return call_by_name(self.fn, self._signature, values)

    def _replace(self, **fields: Any) -> Self:
        changed = copy.copy(self)
        vars(changed).update(fields)
        return changed

    def __repr__(self) -> str:
        inputs = "".join(f", {name}={brief(value)}" for name, value in self._inputs.items())
        earlier = f" [{', '.join(self._earlier_notes)}]" * bool(self._earlier_notes)
        return f"Model({self.name}{earlier}{inputs})"


def describe_pair(first: Model, second: Model, varied: Iterable[str] = ()) -> tuple[str, str]:
    """Names for two models that tell them apart, leaving out the inputs that a grid varies."""
    if first.name != second.name:
        return first.name, second.name
    shared = [name for name in first.inputs if name in second.inputs and name not in set(varied)]
    differing = [name for name in shared if brief(first.inputs[name]) != brief(second.inputs[name])]

    def describe(model: Model, role: str) -> str:
        details = ", ".join(f"{name}={brief(model.inputs[name])}" for name in differing)
        return f"{model.name} ({details or role})"

    return describe(first, "numerator"), describe(second, "denominator")
