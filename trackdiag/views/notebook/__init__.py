"""What the public values show of themselves: Altair charts, and HTML for Jupyter."""
