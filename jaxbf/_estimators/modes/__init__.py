"""The search for modes: a first look at every cell, and a survey of those left in doubt."""
