"""The command line: one module for each subcommand, holding its arguments and its printing."""
