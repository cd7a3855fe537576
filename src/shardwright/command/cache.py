"""`shardwright cache`: shows or clears the disk cache."""

from argparse import Namespace

from shardwright import cache
from shardwright.cluster import format_bytes
from shardwright.errors import Error


def run(options: Namespace) -> None:
    before = cache.usage()
    if options.clear:
        cache.clear()
        if cache.usage() == before != {}:
            raise Error(f"cannot delete the entries in {cache.folder()}. Check the folder's permissions.")
        print(f"Cleared {format_bytes(sum(usage.size for usage in before.values()))} from {cache.folder()}")
        return
    print(cache.folder())
    for kind, usage in before.items():
        print(f"  {kind}: {usage.entries:,} ({format_bytes(usage.size)})")
    if not before:
        print("  empty")
