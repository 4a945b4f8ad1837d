"""What the loop counts, checks, shows and saves between chunks."""
