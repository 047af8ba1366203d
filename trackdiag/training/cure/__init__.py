"""`trackdiag cure`: runs the overrides that a run's findings propose, beside an unchanged control."""
