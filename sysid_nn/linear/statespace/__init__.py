"""Linear state-space models."""
