"""Ways to turn a bag of tile embeddings into one output."""
