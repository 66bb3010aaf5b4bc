"""Static nonlinearities."""
