"""Records of experiments: cutting them up, diagnosing them, and their regressors."""
