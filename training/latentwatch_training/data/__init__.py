"""Select, preprocess and split the training rows."""
