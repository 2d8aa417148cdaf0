"""Reading labels: mask images and outlines."""
