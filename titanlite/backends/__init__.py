"""What differs between a CPU, a GPU and Trainium."""
