"""`train` and `resume`: from a request to a plan, a job and its result."""
