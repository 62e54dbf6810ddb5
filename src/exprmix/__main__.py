"""The entry point of the `exprmix` process."""

import gc

from exprmix.cli import main


def run() -> None:
    # Imports create a million long-lived objects. At the default threshold, collection takes a fifth of a small run.
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()


if __name__ == "__main__":
    run()
