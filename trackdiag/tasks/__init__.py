"""Example models, data and environments. They use the public API alone, and may change in any release."""
