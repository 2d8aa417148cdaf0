"""Networks: what they are built from, where they run, and their weights files."""
