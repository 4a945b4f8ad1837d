"""The training cycle, and what it runs on: collectors, compiled programs and devices."""
