"""Polynomial models, from ARX to Box-Jenkins."""
