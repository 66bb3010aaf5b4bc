"""Axis labels. This file does not load Matplotlib, so a record can use it."""


def time_label(time_unit: str) -> str:
    """Return the label of a time axis."""
    return f"time [{time_unit}]" if time_unit else "time"


def frequency_label(time_unit: str) -> str:
    """Return the label of a frequency axis."""
    return f"frequency [rad/{time_unit}]" if time_unit else "frequency [rad per unit of time]"
