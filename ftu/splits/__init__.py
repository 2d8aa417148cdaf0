"""Fold assignment, duplicate images, and every check against leakage."""
