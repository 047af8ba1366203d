"""`convert_norms`: changes the kind and the placement of the norm layers in a model that someone else wrote."""
