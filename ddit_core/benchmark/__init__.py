"""Compares set-ups with the baseline, which users know as stock, and tunes a schedule."""
