"""Each framework set up for a world. A module here imports its library only when called."""
