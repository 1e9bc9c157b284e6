"""Training of the two-tower model on positive events, by sampled softmax."""
