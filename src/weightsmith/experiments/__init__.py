"""Train, merge, score and report, as cached stages."""
