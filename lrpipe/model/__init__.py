"""The fitted model: its stored form, its predictions and its SQL."""
