"""Choose the bottleneck and the hidden layers by ROC AUC."""
