"""A run's files: where they go, their formats, and reading them back. No torch here."""
