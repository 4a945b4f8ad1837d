"""What every command starts with: the user's request, checked, and the environment that it names."""
