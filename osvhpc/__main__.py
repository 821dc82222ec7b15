"""`python -m osvhpc` is the `osvhpc` command."""

from osvhpc.cli.main import main

main()
