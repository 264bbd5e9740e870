"""The built-in optimizers: each one's rule, and how its hyperparameters become its scalars."""
