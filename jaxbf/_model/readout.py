"""The results of one run of a model at a position: densities, checks, data and values."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxbf._model import discrete, handling, sites
from jaxbf._model.domains import argument_faults, hides_arguments
from jaxbf._model.propriety import flat_checks
from jaxbf._model.rounding import is_clamped
from jaxbf._model.validity import Check, value_checks

SCALE, DATA = "scale of ", "data of "


class Block(NamedTuple):
    """Where a latent site sits in the flat vector, and its shapes there and in the model.

    Attributes
    ----------
    has_prior
        Whether the site has a density of its own.
    is_doubtful
        Whether that density has yet to be shown to integrate to 1.
    safe_range
        The coordinates between which rounding leaves the density alone.
    """

    name: str
    start: int
    shape: tuple[int, ...]
    constrained_shape: tuple[int, ...]
    has_prior: bool
    is_doubtful: bool
    safe_range: tuple[float, float]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)


def cut(blocks: Sequence[Block], position: Any) -> dict[str, Any]:
    """Each site's coordinates. One split has a far simpler gradient than a slice for each."""
    pieces = jnp.split(position, [block.start for block in blocks[1:]])
    return {b.name: piece.reshape(b.shape) for b, piece in zip(blocks, pieces, strict=False)}


class Reader:
    """Reads a model out. Afterwards ``checks`` and ``factors`` describe the results."""

    def __init__(self, blocks: Sequence[Block], choices: Sequence[discrete.Choice]) -> None:
        self._blocks, self._choices = blocks, choices
        self.checks: list[Check] = []
        self.factors: list[str] = []

    def read(
        self, run: handling.Run, switches: Mapping[str, sites.Switch], position: Any
    ) -> dict[str, Any]:
        """The results at a position, with any discrete sites summed out."""

        def given(chosen: dict[str, Any]) -> dict[str, Any]:
            results, self.checks[:], self.factors[:] = _evaluate(
                run, switches, self._blocks, position, chosen
            )
            return results

        if not self._choices:
            return given({})
        if discrete.is_listable(self._choices):
            results = discrete.sum_over_list(given, self._choices, self.checks, position)
        else:
            results = given({})
            log_prior, results["log_likelihood"] = discrete.sum_over_plates(
                run, self._choices, cut(self._blocks, position)
            )
            results["log_prior"] = log_prior + results["log_jacobian"]
            results["values"] = {
                block.name: results["values"][block.name] for block in self._blocks
            }
            results["clamped"] = {}
            # What fails for one value of the discrete sites may be fine for the others.
            results["valid"] = [
                valid | check.is_symptom
                for check, valid in zip(self.checks, results["valid"], strict=True)
            ]
        total = results["log_prior"] + results["log_likelihood"]
        self.checks.append(
            Check(
                self._choices[0].name,
                "the log density, summed over this discrete parameter's values, is {value}. Check "
                "its prior probabilities, and that the data are possible under at least one of its "
                "values.",
                (),
                is_symptom=True,
            )
        )
        results["checked"].append(total)
        results["valid"].append(jnp.isfinite(total))
        # A scale that depends on a discrete site cannot be non-centred.
        return {name: value for name, value in results.items() if not name.startswith(SCALE)}


def _evaluate(
    run: handling.Run,
    switches: Mapping[str, sites.Switch],
    blocks: Sequence[Block],
    position: Any,
    chosen: Mapping[str, Any],
) -> tuple[dict[str, Any], list[Check], list[str]]:
    coordinates = cut(blocks, position)
    discretes: set[str] = set()

    def latent_fn(site: sites.Site, coordinates: Mapping[str, Any] = coordinates) -> Any:
        if site["name"] not in coordinates:
            discretes.add(site["name"])
            if site["name"] not in chosen:
                return sites.lowest_value(site)
            value = chosen[site["name"]]
            return sites.this_step(
                site, jnp.asarray(value) if jnp.ndim(value) else value, len(sites.shape_of(site))
            )
        return sites.constrain(site, coordinates[site["name"]], switches.get(site["name"]))

    def shifted_fn(padded: sites.Site) -> dict[str, sites.Site]:
        hidden, own = ~sites.observed_mask(padded), coordinates[padded["name"]]
        hidden = hidden.any(axis=tuple(range(-padded["fn"].support.event_dim, 0)))
        moved = own + hidden.reshape(hidden.shape + (1,) * (own.ndim - hidden.ndim))
        return handling.run_model(
            run, lambda s: latent_fn(s, coordinates | {padded["name"]: moved})
        )

    trace = handling.run_model(run, latent_fn)
    latents = [trace[block.name] for block in blocks]
    observed = [
        site
        for name, site in trace.items()
        if site["type"] == "sample" and site["is_observed"] and name not in run.dropped
    ]
    log_priors = [
        sites.log_prior_of(site, coordinates[site["name"]], switches.get(site["name"]))
        for site in latents
    ]
    log_likelihoods = [sites.log_likelihood_of(site) for site in observed]
    ranges = [
        sites.typical_range(site, block.shape) for site, block in zip(latents, blocks, strict=True)
    ]

    summed = [site for name, site in trace.items() if name in discretes]
    log_priors += [jnp.sum(site["fn"].log_prob(site["value"])) for site in summed]
    log_jacobians = [
        sites.log_jacobian_of(s, coordinates[s["name"]], s["value"]) for s in latents if summed
    ]

    found = list(flat_checks(latents, trace, run, shifted_fn))
    for site, total in zip(
        [*latents, *summed, *observed], [*log_priors, *log_likelihoods], strict=True
    ):
        message = (
            "its log density is {value} at every parameter value tried. Look for missing values "
            "among the inputs, and for data that the model makes impossible."
        )
        finite = (Check(site["name"], message, (), is_symptom=True), total, jnp.isfinite(total))
        found += [*value_checks(site), finite]
    checks, verdicts, undefined = [], [], dict[str, Any]()
    for check, value, valid in found:
        if check.site in switches:
            valid |= switches[check.site].on
        checks.append(check)
        verdicts.append((jnp.broadcast_to(value, valid.shape), valid))
        if check.is_prior:
            # A zero or an infinity is overflow, which is no fault of the prior's.
            breach = jnp.any(~valid & jnp.isfinite(value) & (value != 0))
            undefined[check.site] = breach | undefined.get(check.site, False)
    # A site that is placed in a region has its prior counted with the parameters behind it.
    placed = [site for site in observed if "placed" in site["infer"]]
    behind = {site["infer"].get("places"): at for at, site in enumerate(latents)}
    for index, site in enumerate(observed):
        if site["name"] in behind:
            log_priors[behind[site["name"]]], log_likelihoods[index] = log_likelihoods[index], 0.0
    log_prior = sum(log_priors, jnp.zeros(()))
    if run.dropped:
        log_prior = jnp.where(jnp.any(jnp.array([*undefined.values()])), -jnp.inf, log_prior)

    suspects = [
        flag
        for site in (*latents, *observed)
        if run.may_be_undefined
        for *_, outside, is_nan in argument_faults(site)
        for flag in (outside, is_nan)
    ]
    suspects += [
        jnp.isnan(total)
        for site, total in zip(observed, log_likelihoods, strict=True)
        if run.may_be_undefined and hides_arguments(site)
    ]

    inexact = {
        site["name"]: flag
        for site in observed
        if (flag := getattr(site["fn"], "is_inexact", None)) is not None
    }
    results = {
        "log_prior": log_prior,
        "site_priors": log_priors[: len(latents)],
        "undefined": undefined,
        "suspect": jnp.any(jnp.array(suspects, bool)),
        "clamped": {
            site["name"]: jnp.any(floor & sites.observed_mask(site))
            for site in observed
            if (floor := is_clamped(site)) is not None
        }
        | inexact,
        "integrated": dict.fromkeys(inexact, ()),
        "log_likelihood": sum(log_likelihoods, jnp.zeros(())),
        "log_jacobian": sum(log_jacobians, jnp.zeros(())),
        "centre": join([centre for centre, _ in ranges]),
        "spread": join([spread for _, spread in ranges]),
        "checked": [value for value, _ in verdicts],
        "valid": [valid for _, valid in verdicts],
        "values": {
            name: jax.tree.map(jnp.asarray, site["value"])
            for name, site in trace.items()
            if name in {*coordinates, *discretes, *(x["name"] for x in placed)}
            or site["type"] == "deterministic"
        },
    }
    for site in latents:
        if site["name"] not in run.non_centred and (scale := sites.scale_of(site)) is not None:
            results[SCALE + site["name"]] = jnp.asarray(scale)
    for site in (site for site in placed if site["infer"]["placed"] is not None):
        results[SCALE + site["name"]] = jnp.asarray(site["infer"]["placed"])
    if not summed:
        leaves = jax.tree.leaves([site["fn"] for site in (*latents, *observed)])
        results["arguments"] = [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]
    observed = [site for site in observed if site["name"] not in run.declared]
    results |= {DATA + s["name"]: sites.data_of(s) for s in observed if not sites.is_factor(s)}
    return results, checks, [site["name"] for site in observed if sites.is_factor(site)]


def join(arrays: Sequence[Any]) -> Any:
    """Arrays, flattened and end to end."""
    return jnp.concatenate([jnp.zeros(0), *(jnp.ravel(jnp.asarray(array)) for array in arrays)])
