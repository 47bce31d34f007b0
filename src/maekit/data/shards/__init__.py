"""Reading and writing WebDataset tars, on disk or behind a URL."""
