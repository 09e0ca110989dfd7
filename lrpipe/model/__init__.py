"""Expressions, terms, the encoder, and the fitted model with its JSON."""
