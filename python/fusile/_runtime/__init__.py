"""What runs around a compiled graph: frozen weights and CUDA graphs."""
