"""Hooks that take measurements from a training loop without changing it."""
