"""Hidden Markov chains: of tunes, of tagged words, and of marked animals."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax.scipy.special import expit, logit, logsumexp
from numpyro import factor, handlers, plate, sample
from numpyro.contrib.control_flow import scan
from numpyro.infer.reparam import LocScaleReparam
from numpyro.ops.indexing import Vindex

import jaxbf as bf


def _state(name, probs):
    return sample(name, dist.Categorical(probs), infer={"enumerate": "parallel"})


def _moves(name, *parents):
    """Rows of a transition table for two states, which favour staying over changing."""
    rows = dist.Dirichlet(1 + jnp.eye(2)).expand([*parents, 2])
    return sample(name, rows.to_event(len(parents) + 1))


def _presses(*shape):
    return sample("presses", dist.Beta(0.5, 0.9).expand(shape).to_event(len(shape)))


def _play(notes, lengths, num_carried, advance_fn, press_fn, history=1):
    """Observe (tune, beat, key) notes, padded beyond ``lengths``. Every state starts at 0."""
    num_tunes, _, num_keys = notes.shape

    def step(carry, chord):
        states, last_chord, beat = carry
        with plate("tunes", num_tunes, dim=-2), handlers.mask(mask=(beat < lengths)[:, None]):
            states = advance_fn(*states)
            with plate("keys", num_keys, dim=-1) as keys:
                probs = press_fn(states, last_chord, keys)
                chord = sample("notes", dist.Bernoulli(probs), obs=chord)
        return (states, chord, beat + 1), None

    states = (jnp.zeros((num_tunes, 1), jnp.int32),) * num_carried
    silence = jnp.zeros((num_tunes, num_keys), jnp.int32)
    scan(step, (states, silence, 0), jnp.moveaxis(notes, 1, 0), history=history)


def one_chain(notes, lengths):
    moves, presses = _moves("moves"), _presses(2, notes.shape[2])
    _play(
        notes,
        lengths,
        1,
        lambda state: (_state("state", moves[state]),),
        lambda states, *_: presses[states[0].squeeze(-1)],
    )


def autoregressive_chain(notes, lengths):
    """A key also remembers whether it was down on the beat before."""
    moves, presses = _moves("moves"), _presses(2, 2, notes.shape[2])
    _play(
        notes,
        lengths,
        1,
        lambda state: (_state("state", moves[state]),),
        lambda states, last_chord, keys: presses[states[0], last_chord, keys],
    )


def two_chains(notes, lengths, coupled):
    """If ``coupled``, the first chain's new state chooses the second one's transition table."""
    leads = _moves("leads")
    moves = _moves("moves", 2) if coupled else _moves("moves")
    presses = _presses(2, 2, notes.shape[2])

    def advance(leader, follower):
        leader = _state("leader", leads[leader])
        row = Vindex(moves)[leader, follower] if coupled else moves[follower]
        return leader, _state("follower", row)

    _play(notes, lengths, 2, advance, lambda states, _, keys: presses[*states, keys])


def second_order_chain(notes, lengths, with_prior):
    with handlers.mask(mask=with_prior):
        moves, presses = _moves("moves", 2), _presses(2, notes.shape[2])
    _play(
        notes,
        lengths,
        2,
        lambda older, newer: (newer, _state("state", Vindex(moves)[older, newer])),
        lambda states, *_: presses[states[1].squeeze(-1)],
        history=2,
    )


def simulate_tunes(lengths):
    rng, lengths = np.random.default_rng(1), np.array(lengths)
    states = np.cumsum(rng.random((len(lengths), lengths.max())) < 0.3, axis=1) % 2
    notes = rng.binomial(1, np.array([[0.8, 0.3], [0.1, 0.6]])[states])
    notes[np.arange(lengths.max()) >= lengths[:, None]] = 0
    return {"notes": notes.astype(np.int32), "lengths": lengths}


def partly_tagged_text(tags, words, untagged):
    """Two tags and three words. The untagged text enters as a factor, by the forward algorithm."""
    moves = sample("moves", dist.Dirichlet(jnp.ones((2, 2))))
    usage = sample("usage", dist.Dirichlet(jnp.full((2, 3), 0.3)))
    sample("tags", dist.Categorical(moves[tags[:-1]]), obs=tags[1:])
    sample("words", dist.Categorical(usage[tags]), obs=words)

    def read(log_filter, word):
        ahead = logsumexp(log_filter[:, None] + jnp.log(moves), axis=0)
        return ahead + jnp.log(usage[:, word]), None

    log_filter, _ = jax.lax.scan(read, jnp.log(usage[:, untagged[0]] / 2), untagged[1:])
    factor("untagged", logsumexp(log_filter, keepdims=True))


def simulate_text():
    rng = np.random.default_rng(2)
    tags = np.cumsum(rng.random(22) < 0.3) % 2
    words = tags + rng.binomial(1, 0.2 + 0.6 * tags)
    return {"tags": tags[:14], "words": words[:14], "untagged": words[14:]}


def _recapture(seen, survival_fn):
    """The Cormack-Jolly-Seber likelihood of (animal, year) sightings, given each first capture."""
    detection = sample("detection", dist.Uniform(0.0, 1.0))

    def year(carry, sighted):
        marked, alive = carry
        survival = survival_fn()
        with plate("animals", len(seen), dim=-1), handlers.mask(mask=marked):
            probs = dist.util.clamp_probs(jnp.where(marked, survival * alive, 1.0))
            alive = sample("alive", dist.Bernoulli(probs), infer={"enumerate": "parallel"})
            sample("seen", dist.Bernoulli(dist.util.clamp_probs(alive * detection)), obs=sighted)
        return (marked | (sighted == 1), alive), None

    scan(year, (seen[:, 0] == 1, jnp.ones(len(seen), jnp.int32)), seen.T[1:])


def constant_survival(seen):
    survival = sample("survival", dist.Uniform(0.0, 1.0))
    _recapture(seen, lambda: survival)


def yearly_survival(seen):
    _recapture(seen, lambda: sample("survival", dist.Uniform(0.0, 1.0)))


def pooled_survival(seen):
    centre = logit(sample("typical", dist.Uniform(0.0, 1.0)))
    spread = sample("spread", dist.Uniform(0.0, 5.0))

    @handlers.reparam(config={"log_odds": LocScaleReparam(0)})
    def survival_fn():
        return expit(sample("log_odds", dist.Normal(centre, spread)))

    _recapture(seen, survival_fn)


def survival_by_sex(seen, male):
    females, males = (sample(name, dist.Uniform(0.0, 1.0)) for name in ("females", "males"))
    _recapture(seen, lambda: females + male * (males - females))


def survival_by_sex_and_year(seen, male):
    gap = sample("gap", dist.Normal(0.0, 5.0))
    _recapture(seen, lambda: expit(sample("log_odds", dist.Normal(0.0, 5.0)) + male * gap))


def simulate_sightings(num_animals, num_years):
    rng = np.random.default_rng(3)
    age = np.arange(num_years) - np.arange(num_animals)[:, None] % (num_years - 1)
    alive = (age > 0) & (age < rng.geometric(0.3, (num_animals, 1)))
    return ((age == 0) | (alive & (rng.random(age.shape) < 0.6))).astype(np.int32)


def examples():
    tunes, seen, male = simulate_tunes([7, 5, 4]), simulate_sightings(18, 5), np.arange(18) // 9
    return {
        "hmm_enum/plain": bf.Model(one_chain, **tunes),
        # The short data have few enough joint states to list, which is another route to the sum.
        "hmm_enum/short": bf.Model(one_chain, **simulate_tunes([4, 2])),
        "hmm_enum/autoregressive": bf.Model(autoregressive_chain, **tunes),
        "hmm_enum/factorial": bf.Model(two_chains, **tunes, coupled=False),
        "hmm_enum/coupled": bf.Model(two_chains, **tunes, coupled=True),
        "hmm_enum/second_order": bf.Model(second_order_chain, **tunes, with_prior=True),
        "hmm": bf.Model(partly_tagged_text, **simulate_text()),
        "capture_recapture/constant": bf.Model(constant_survival, seen),
        "capture_recapture/short": bf.Model(constant_survival, simulate_sightings(3, 4)),
        "capture_recapture/yearly": bf.Model(yearly_survival, seen),
        "capture_recapture/pooled": bf.Model(pooled_survival, seen),
        "capture_recapture/sex": bf.Model(survival_by_sex, seen, male),
        "capture_recapture/sex_and_year": bf.Model(survival_by_sex_and_year, seen, male),
    }
