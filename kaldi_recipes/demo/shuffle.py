"""Copy lines from standard input to standard output in an order fixed by a seed."""

import argparse
import random
import sys


def main() -> None:
    """Shuffle the lines."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seed", type=int)
    generator = random.Random(parser.parse_args().seed)
    # Python keeps the sequence of random() across versions, but not that of shuffle().
    sys.stdout.writelines(sorted(sys.stdin, key=lambda _: generator.random()))


if __name__ == "__main__":
    main()
