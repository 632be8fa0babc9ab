"""Training the learned router."""
