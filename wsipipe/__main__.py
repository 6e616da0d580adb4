"""`python -m wsipipe`."""

from wsipipe.cli.main import main

main(prog_name="wsipipe")
