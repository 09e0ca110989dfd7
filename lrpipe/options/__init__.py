"""Options in groups, each declared once."""
