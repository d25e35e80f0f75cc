"""Upper bounds: points that the model labels differently."""
