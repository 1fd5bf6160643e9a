"""Training in several processes. Parallelism is applied to a plain model, from outside."""
