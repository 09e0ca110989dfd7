"""What to fit: expressions, formulas and terms, and the encoding of rows for them."""
