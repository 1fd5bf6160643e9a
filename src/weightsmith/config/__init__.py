"""Settings: validated specs, the files that they come from, and registries of them."""
