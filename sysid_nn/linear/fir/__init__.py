"""Finite impulse responses, with Gaussian-process priors."""
