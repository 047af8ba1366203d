"""Thin callbacks for other trainers. Each takes the arguments of `trackdiag.watch`, and finds the loss and scaler."""
