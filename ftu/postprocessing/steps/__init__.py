"""The built-in post-processing steps. Every module here is imported, and registers its steps."""
