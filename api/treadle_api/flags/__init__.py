"""From the command line, a YAML file and the environment to the settings of `treadle serve`."""
