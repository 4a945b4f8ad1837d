"""A trained network's activity: recording it, changing it, and analysing it."""
