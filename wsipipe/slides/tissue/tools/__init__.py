"""A reader for the files of each annotation tool. What one cannot follow is a ValueError or a KeyError."""
