"""From a least-squares problem to its coefficients."""
