"""Episodes: several turns of a model, with its tools and its environment between them."""
