"""Running a policy in environments, for training and for evaluation."""
