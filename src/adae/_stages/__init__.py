"""The steps of an embedding, one to a file. A model is a sequence of them."""
