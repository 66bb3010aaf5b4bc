"""What a model is: its structure, how it runs and starts, and the record of its fit."""
