"""The verbs on one or a few models, and the machinery that a sweep shares with them."""
