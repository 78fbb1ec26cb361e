"""brms and bridgesampling, through Rscript.

A fit takes minutes, so only the full model is run, once, and the null is taken to cost the same.
"""

import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np

# The formula, the family and the priors.
MODELS = {
    "reading": (
        "RT ~ so + (1 + so | subj) + (1 + so | item)",
        "lognormal",
        "Intercept=normal(6,0.6) b=normal(0,0.2) sd=normal(0,0.2) sigma=normal(0,0.5) cor=lkj(2)",
    ),
    "n400": (
        "n400 ~ cloze + (cloze | subj) + (cloze | item)",
        "gaussian",
        "Intercept=normal(2,5) b=normal(0,5) sd=normal(0,2) sigma=normal(10,5) cor=lkj(4)",
    ),
    "bernoulli": (
        "y ~ a + (a | subj) + (a | item)",
        "bernoulli",
        "Intercept=normal(0,1.5) b=normal(0,1) sd=normal(0,1) cor=lkj(2)",
    ),
}
# Iterations of each of four chains, of which 2,000 are warm-up; adapt_delta; the bridge.
SETTINGS = {
    ("brms as taught", "reading"): (10_000, 0.99, "normal"),
    ("brms as taught", "n400"): (20_000, 0.9, "normal"),
    ("brms, lean", "reading"): (7000, 0.8, "warp3"),
    ("brms, lean", "bernoulli"): (7000, 0.8, "warp3"),
}


def is_installed():
    probe = ["Rscript", "-e", "library(brms); library(bridgesampling)"]
    return shutil.which("Rscript") and not subprocess.run(probe, capture_output=True).returncode


def measure(tool, name, problem):
    """The seconds of compiling, those of sampling and bridging, and the log marginal likelihood."""
    text, family, priors = MODELS[name]
    centred = {key: problem.inputs[key] for key in ("so", "cloze") if key in problem.inputs}
    return run(
        problem.frame.assign(**centred), text, family, *SETTINGS[tool, name], *priors.split()
    )


def run(frame, *arguments):
    """What `measure` returns, from the arguments of brms.R that follow its CSV."""
    with tempfile.TemporaryDirectory() as folder:
        frame.to_csv(path := Path(folder, "data.csv"))
        command = ["Rscript", Path(__file__).with_suffix(".R"), path, *arguments]
        output = subprocess.run(
            list(map(str, command)), stdout=subprocess.PIPE, text=True, check=True
        )
    return np.array(output.stdout.split()[-3:], float)
