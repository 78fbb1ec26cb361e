"""The parts of the sentence that reports an estimate in a paper."""

import re
from collections.abc import Iterable, Mapping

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


def name_all_priors(priors: Mapping[str, Mapping[str, str]]) -> list[str]:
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
