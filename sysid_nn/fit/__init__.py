"""How a structure is fitted, whatever its family."""
