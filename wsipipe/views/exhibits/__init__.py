"""The figures and tables of a page, each of which is also a file of its own."""
