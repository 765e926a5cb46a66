"""Prints the benchmarks as one Markdown table: python -m tests.benchmarks [loop dist log ...]."""

import argparse
import multiprocessing
import os
import sys

from . import page
from .report import COLUMNS, line, print_rows

TOPICS = [
    "loop",
    "dist",
    "accumulate",
    "scale",
    "log",
    "ckpt",
    "resume",
    "check",
    "mirror",
    "state",
    "download",
    "rand",
    "stream",
    "import",
    "growth",
]


def main():
    parser = argparse.ArgumentParser(prog="nox -s bench --")
    parser.add_argument("topics", nargs="*", help=f"the default is all: {', '.join(TOPICS)}")
    parser.add_argument("--save", action="store_true", help="put the tables and the chart into docs/performance.md")
    args = parser.parse_args()
    topics = args.topics or TOPICS
    if unknown := [topic for topic in topics if topic not in TOPICS]:
        parser.error(f"there is no topic {unknown[0]!r}. Choose from {', '.join(TOPICS)}.")
    print(line(COLUMNS), line(["---"] * len(COLUMNS)), sep="\n", flush=True)
    os.environ["PYTHONWARNINGS"] = "ignore::UserWarning"  # the peers' advice would land between the rows
    os.environ["TORCH_CPP_LOG_LEVEL"] = "ERROR"
    failed = False
    for topic in topics:  # a process each, so that one topic's heap and threads do not colour the next
        context = multiprocessing.get_context("spawn")
        with context.Manager() as manager:
            lines = manager.list()
            process = context.Process(target=print_rows, args=(topic, lines))
            process.start()
            process.join()
            failed |= process.exitcode != 0
            if args.save and process.exitcode == 0:
                page.replace_table(topic, list(lines))
    if args.save:
        page.draw_chart()
    return failed


if __name__ == "__main__":
    sys.exit(main())
