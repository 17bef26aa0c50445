"""The model file, and the stages that score with it: align, prepare, score, attribute."""
