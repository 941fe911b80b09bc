"""`titanlite check`: tiny jobs on this machine's devices, compared with the CPU."""
