"""Send records while everything breaks, then check that nothing was lost or repeated.

python -m benchmarks.faults [--records 1000000] [--faults 1000] [--seed 0]
"""

import argparse
import time

from benchmarks.faults.deployments import OneAddress, WithSentinel
from benchmarks.faults.run import fault_run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    options, start = parser.parse_args(), time.monotonic()
    for kind, fifths in ((OneAddress, 4), (WithSentinel, 1)):
        records, faults = options.records * fifths // 5, options.faults * fifths // 5
        done, totals = fault_run(records, faults, options.seed, kind)
        print(f"{kind.__name__}: {done.total()} faults: {dict(done)}")
        print(*(f"  {count:,} {name}" for name, count in totals.items()), sep="\n", flush=True)
    print(f"Nothing was lost, repeated or out of order. {time.monotonic() - start:.0f} s")


if __name__ == "__main__":
    main()
