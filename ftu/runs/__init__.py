"""The run directory: its layout, metadata, results, migrations and resume checks."""
