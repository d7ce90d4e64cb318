"""Several engines: where each runs, and which one gets a request."""
