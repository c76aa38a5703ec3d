"""Image metrics, and the models that they need."""
