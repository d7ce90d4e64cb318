"""The command line and the HTTP server. Flags and routes are public; the modules are not."""
