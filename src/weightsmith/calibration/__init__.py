"""Methods that run the models on data. Each ends in an ordinary recipe, or in refined weights."""
