"""The response's density: its families, and the forms in which it is quick to evaluate."""
