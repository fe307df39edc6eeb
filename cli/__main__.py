"""`python -m adloom.cli`."""

from adloom.cli.main import main

if __name__ == "__main__":
    main()
