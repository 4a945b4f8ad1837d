"""What environments, algorithms and the run loop promise each other."""
