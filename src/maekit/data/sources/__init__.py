"""From what the user names as data to images, labels and splits."""
