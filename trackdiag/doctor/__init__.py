"""`trackdiag doctor`: checks a user's own set-up."""
