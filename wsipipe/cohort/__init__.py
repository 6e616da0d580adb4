"""Label sheets, the ids in them, and the splits that follow from them."""
