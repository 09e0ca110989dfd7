"""A folder of drops and model versions, and the steps of retraining it."""
