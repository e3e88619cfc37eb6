"""`python -m replaysvc`."""

from replaysvc.cli import main

if __name__ == "__main__":
    main()
