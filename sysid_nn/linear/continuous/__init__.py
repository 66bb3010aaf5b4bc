"""Continuous-time transfer functions and process models."""
