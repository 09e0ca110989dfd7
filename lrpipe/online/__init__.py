"""Learning from one example at a time, for ever."""
