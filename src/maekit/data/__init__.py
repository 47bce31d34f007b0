"""Sources, sample order, decoding, augmentation and packing."""
