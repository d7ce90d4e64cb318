"""One module for each of the `treadle` command's subcommands."""
