"""Gaussian processes: kernels, posteriors, and the models that are made of them."""
