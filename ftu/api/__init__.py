"""The Python interface, which `import ftu` offers and the commands call."""
