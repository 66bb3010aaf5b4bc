"""Reading logs, and the model file."""
