"""A run: its inputs, its folder, the parts that the loop calls, its checkpoints and its export."""
