"""Training by gradient descent: the step, the epoch loop and the hyperparameter search. Needs Keras on TensorFlow."""
