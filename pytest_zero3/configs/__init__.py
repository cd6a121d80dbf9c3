"""DeepSpeed and accelerate configs: building them, and reading them as people have them."""
