"""The modes that a result's diagnostics list."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    import pandas as pd


def frame_of_modes(diagnostics: Mapping[str, Any]) -> "pd.DataFrame":
    """A row for each mode. A parameter that is itself called ``share`` gets an underscore."""
    import pandas as pd

    modes = diagnostics.get("modes", {"share": [1.0], "parameters": {}})
    columns = {name + "_" * (name == "share"): x for name, x in modes["parameters"].items()}
    return pd.DataFrame({"share": modes["share"]} | columns).rename_axis("mode")


def facts_on_modes(diagnostics: Mapping[str, Any], owner: str = "") -> list[tuple[str, str]]:
    """A line for a report, if there are several modes."""
    if "modes" not in diagnostics:
        return []
    shares, where = diagnostics["modes"]["share"], f" in {owner}" * bool(owner)
    share = "over 99%" if shares[0] > 0.99 else f"{shares[0]:.0%}"
    largest = f", of which the largest holds {share} of the mass"
    return [("modes", f"{len(shares):,} found{where}{largest * bool(np.isfinite(shares[0]))}")]
