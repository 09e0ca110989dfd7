"""From a data set to a fitted model, and how good that is."""
