"""What the training stages share: their settings, and the wiring of data and model into the loop."""
