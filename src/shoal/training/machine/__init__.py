"""What a run has to work with: devices, memory, other processes and signals."""
