"""The entry point of `python -m neuroevo`."""

from neuroevo.cli.main import main

if __name__ == "__main__":
    main()
