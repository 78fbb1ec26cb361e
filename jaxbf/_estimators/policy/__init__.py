"""Every threshold, repair and fallback of the estimators, each with its reason.

Other modules read them all as ``policy.NAME``. The limits past which a finished estimate is
flagged stand beside their messages, in `jaxbf._checks.verdict`.
"""

# ruff: noqa: F403

from jaxbf._estimators.policy.decisions import *
from jaxbf._estimators.policy.effort import *
from jaxbf._estimators.policy.estimators import *
from jaxbf._estimators.policy.modes import *
