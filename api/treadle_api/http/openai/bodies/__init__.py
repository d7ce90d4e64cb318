"""Request bodies, and what the core is given for them."""
