"""The routes that runs should have taken: read from files, matched to runs, stored and proposed."""
