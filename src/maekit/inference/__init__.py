"""Running a trained model over images, and measuring what it gives."""
