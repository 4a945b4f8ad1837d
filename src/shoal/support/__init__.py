"""What every layer needs: errors, messages, and importing users' code."""
