"""Importance sampling for hierarchical models, with the group effects drawn given the rest."""
