"""From the cells of one column to numbers, labels or times."""
