"""How a model is chosen: `identify`."""
