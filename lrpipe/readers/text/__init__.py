"""Tables that are text: delimited files, JSON Lines and sheets."""
