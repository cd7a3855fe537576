"""Runs a script on the stand-in's cards.

python -m tests.cuda.run examples/train.py --steps 3
torchrun --standalone --nproc-per-node 2 -m tests.cuda.run examples/train.py --steps 3
python -m tests.cuda.run --cards 1 -m shardwright profile
"""

import argparse
import os
import runpy
import sys

from shardwright.cluster import calibration, probes
from tests.cuda import device

CARDS = 4


def install(cards=CARDS):
    """Also shrinks the probes that measure a card, which would take the host minutes."""
    device.install(*[device.Card()] * cards)
    product = probes._matrix_product
    probes._matrix_product = lambda side, *rest: product(min(side, 64), *rest)
    probes.product_side = calibration.product_side = lambda _: 64
    probes._STREAM_BYTES["cuda"] = probes._LARGEST_PAYLOAD["cuda"] = 1 << 18
    probes._MAIN_WINDOW = probes._WINDOW = 0.02
    calibration._load_or_measure = lambda *_: {}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", type=int, default=CARDS, choices=range(1, 9), help="default: %(default)s")
    parser.add_argument("-m", dest="is_module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    options = parser.parse_args()
    if not options.command:
        parser.error("name a script")
    install(options.cards)
    sys.argv = options.command
    if options.is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.path.insert(0, os.path.dirname(sys.argv[0]))
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
