"""Finding the models that a run starts from: its base, an adapter, earlier runs and a teacher."""
