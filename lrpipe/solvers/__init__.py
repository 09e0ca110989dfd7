"""From moments and rows to coefficients."""
