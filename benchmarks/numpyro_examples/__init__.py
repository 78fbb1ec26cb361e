"""Our own versions of the models in NumPyro's gallery of examples, on small simulated data.

Each keeps the constructs that make the original hard to trace, such as an int32 carry or a mask
over enumerated states. ``python -m benchmarks.numpyro_examples`` estimates them all.
"""

from benchmarks.numpyro_examples import (
    functions,
    ill_posed,
    markov,
    mixtures,
    regression,
    series,
)

EXAMPLES = {
    name: model
    for subject in (markov, mixtures, series, regression, functions)
    for name, model in subject.examples().items()
}
"""The models that have a marginal likelihood, under the name of NumPyro's example."""

ILL_POSED = ill_posed.examples()
"""The models that must be refused."""
