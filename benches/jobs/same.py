"""Check that each job computes the same on `cudaMallocAsync` with and without `snugmem run`."""

import argparse
import contextlib
import sys

from harness import Worker, WorkerError, print_header, print_row


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with contextlib.ExitStack() as stack:
        workers = [Worker("async"), Worker("snugmem-async")]
        for worker in workers:
            stack.callback(worker.stop)
        jobs, _ = (worker.read()["jobs"] for worker in workers)
        print_header(["Job", "Tensors", "That differ"])
        differing = 0
        for job in jobs:
            for worker in workers:
                worker.tell(f"digests {job}")
            plain, ours = (worker.read()["digests"] for worker in workers)
            count = sum(first != second for first, second in zip(plain, ours, strict=True))
            print_row([job, str(len(plain)), str(count)])
            differing += count
    if differing:
        sys.exit("the results differ")


if __name__ == "__main__":
    try:
        main()
    except WorkerError as error:
        sys.exit(str(error))
