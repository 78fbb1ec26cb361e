"""The host loop: which cells are sampled, for how long, and where their estimates go."""
