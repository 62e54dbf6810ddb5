"""Quality control of cells."""
