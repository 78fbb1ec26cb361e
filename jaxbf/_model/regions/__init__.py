"""A joint prior cut to the region where a condition holds, by a change of variables."""
