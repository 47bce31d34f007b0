"""The HTML page, its plots and pictures, and the model card."""
