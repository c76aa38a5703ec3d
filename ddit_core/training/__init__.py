"""Distills an adapter from the frozen model, on trajectories that the model samples."""
