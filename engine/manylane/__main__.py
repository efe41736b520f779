"""`python -m manylane`."""

from manylane.cli import main

if __name__ == "__main__":
    main()
