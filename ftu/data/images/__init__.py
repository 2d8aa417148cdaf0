"""Reading the pixels and the metadata of image files."""
