"""Finding each column's type and notation."""
