"""Running other people's scripts: their configs and versions, the world, and the verdict."""
