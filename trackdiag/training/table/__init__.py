"""`task=csv`: training on a table in a file."""
