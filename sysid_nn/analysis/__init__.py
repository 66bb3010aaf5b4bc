"""What data and models show: scores, residuals, spectra, responses, delays and orders."""
