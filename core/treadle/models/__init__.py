"""Model families, each laid out as a program."""
