"""The parts of the sentence that reports an estimate in a paper."""

import re
from collections.abc import Iterable, Mapping, Sequence

from jaxbf._model.wording import listed

NOT_ESTIMATED = "not estimated"
_SOURCES = {
    "importance sampling(?! from)": "Raftery & Bao 2010",
    "from a linear mixed model": "Durbin & Koopman 1997",
    "bridge sampling": "Meng & Wong 1996",
    "Warp-III": "Meng & Schilling 2002",
    "thermodynamic integration": "Gelman & Meng 1998",
    "Savage-Dickey": "Chen 1994",
    "reweighting": "Geyer 1994",
}
_PACKAGES = {"jax": "JAX", "numpyro": "NumPyro", "blackjax": "BlackJAX"}


def name_method(method: str) -> str:
    """How an estimate was made, with its sources."""
    sources = "; ".join(source for name, source in _SOURCES.items() if re.search(name, method))
    if not sources:
        return NOT_ESTIMATED if NOT_ESTIMATED in method else "computed exactly"
    method = method.split(", since")[0].replace("Savage-Dickey", "the Savage-Dickey ratio")
    return f"estimated by {method} ({sources})".replace(") (", "; ")


def name_software(versions: Mapping[str, str]) -> str:
    """jaxbf's version, and those of what it stands on."""
    others = ", ".join(f"{title} {versions[name]}" for name, title in _PACKAGES.items())
    return f"jaxbf {versions['jaxbf']} ({others})"


def short_names(names: Iterable[str], formulas: Mapping[str, str] | None = None) -> dict[str, str]:
    """Names for the models that go by a whole formula, such as "the model with b_x=0".

    Without ``formulas``, which has those models' own, they are read from the names.
    """
    names = list(names)
    if formulas is None:
        # In a formula, a bracket after a space follows an operator. That of the notes does not.
        found = (re.match(r".*?~.*?([^-+*/:|,=^\s](?= \()|$)", name, re.S) for name in names)
        formulas = {match.string: match[0] for match in found if match}
    if len(set(formulas.values())) > 1 or len(formulas) < len(names):
        return {name: f"model {names.index(name) + 1}" for name in formulas}
    notes = {name: name.removeprefix(own)[2:-1] for name, own in formulas.items()}
    whole = "the full model" if len(names) > 1 else "the model"
    return {
        name: f"the model {'with ' * (not own.startswith('without '))}{own}" if own else whole
        for name, own in notes.items()
    }


def name_ratio(numerator: str, denominator: str) -> str:
    """Such as "y ~ x over the model with b_x=0", for a title."""
    short = short_names([numerator, denominator]).get(denominator, "")
    return f"{numerator} over {short if short.startswith('the ') else denominator}"


def write_paragraph(
    opening: Sequence[str],
    descriptions: Mapping[str, Mapping[str, str]],
    priors: Mapping[str, Mapping[str, str]],
    closing: Sequence[str],
) -> str:
    """The sentences given, around those on the models. A formula is spelt out only once."""
    formulas = {name: own["formula"] for name, own in descriptions.items()}
    unnamed = {k: own for k, own in formulas.items() if k == own or k.startswith(f"{own} (")}
    short = short_names(priors, unnamed)
    text = " ".join(opening)
    if short:
        pattern = "|".join(map(re.escape, sorted(short, key=len, reverse=True)))
        text = re.sub(pattern, lambda match: short[match[0]], text)
    users: dict[str, list[str]] = {}
    for name, own in descriptions.items():
        model = f"the formula {own['formula']}, with {own['likelihood']}"
        users.setdefault(model, []).append(short.get(name, f"the model {name}"))
    models = [
        f"{'the models' if len(own) == len(priors) > 1 else listed(own)} had {model}."
        for model, own in users.items()
    ]
    renamed = {short.get(name, name): own for name, own in priors.items()}
    sentences = [own[0].upper() + own[1:] for own in models]
    return " ".join([text, *sentences, *_name_all_priors(renamed), *closing])


def _name_all_priors(priors: Mapping[str, Mapping[str, str]]) -> list[str]:
    """A sentence for each model. Later ones give only what differs from the first."""
    sentences: list[str] = []
    first: Mapping[str, str] = {}
    for model, own in priors.items():
        changed = {site: text for site, text in own.items() if first.get(site) != text}
        if len(changed) < len(own):
            dropped = [site for site in first if site not in own]
            parts = [*_by_prior(changed), *[f"no {', '.join(dropped)}"] * bool(dropped)]
            rest = f", except: {'; '.join(parts)}" * bool(parts)
            sentences.append(f"Those of {model} were the same{rest}.")
        elif own:
            sentences.append(f"The priors of {model} were: {'; '.join(_by_prior(own))}.")
        first = first or own
    return sentences


def _by_prior(priors: Mapping[str, str]) -> Iterable[str]:
    for text in dict.fromkeys(priors.values()):
        sites = ", ".join(site for site, own in priors.items() if own == text)
        yield f"{sites} {text}" if text.startswith("fixed") else f"{sites} ~ {text}"
