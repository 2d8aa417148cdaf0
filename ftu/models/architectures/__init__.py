"""ftu's own models. Each file here is imported, and registers its models by name."""
