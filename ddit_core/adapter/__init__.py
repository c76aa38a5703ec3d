"""Trained adapters: their configuration, their layers, their file, and the model that runs them."""
