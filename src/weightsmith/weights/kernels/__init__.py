"""Back ends. Each runs any `Program` on a block; none knows of threads or methods."""
