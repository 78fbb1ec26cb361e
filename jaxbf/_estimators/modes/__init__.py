"""The search for modes: a quick one in every cell, and a thorough one where that leaves doubt.

The thorough search is a *survey*. A *climb* is one run of L-BFGS, its *end* is the point that it
reaches, and a *height* is a log density.
"""
