"""The server's side of the process boundary: which engines run where, and the jobs in them."""
