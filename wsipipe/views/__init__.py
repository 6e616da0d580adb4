"""Pictures, pages, tables and text, made from values. It reads no file of a workspace."""
