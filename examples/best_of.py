#!/usr/bin/env python3
"""Tries a command in each of many forks of one snapshot, keeps the best and removes the rest.

    best_of.py sb1@ready
    best_of.py sb1@ready --try 'make OPT=-O2' --try 'make OPT=-Os' --score 'stat -c %s app'

The lowest score wins. Without --try, 20 sandboxes each pack the same bytes in a way of their own.
"""

import argparse
import asyncio
import contextlib
import math
import os
import signal
import sys
from datetime import timedelta

import lamella


def packings(count: int) -> list[str]:
    """Each compresses the same bytes as two pieces, and cuts them in another place."""
    data = "head -c 100000 /bin/sh"
    return [
        f"mkdir /packed; {data} | head -c {cut} | gzip >/packed/a; "
        f"{data} | tail -c +{cut + 1} | gzip >/packed/b"
        for cut in (100_000 * (number + 1) // (count + 1) for number in range(count))
    ]


async def score_of(box: lamella.AsyncSandbox, command: str, options: argparse.Namespace) -> float:
    """Infinite if the command fails, takes too long or brings its guest down."""
    script = f"({command}\n) >&2 && {options.score}"
    try:
        result = await box.run(script, timeout=options.timeout, check=True)
        score = float(result.stdout)
    except lamella.InvalidError:  # Such as too little memory, which is no command's fault.
        raise
    except (lamella.CommandError, lamella.FailedError, ValueError) as error:
        print(f"failed\t{command}\t{error}", flush=True)
        return math.inf
    print(f"{score:.15g}\t{command}", flush=True)
    return score if math.isfinite(score) else math.inf


async def keep_the_best(options: argparse.Namespace) -> bool:
    client = lamella.AsyncClient()
    commands = options.commands or packings(options.count)
    turn = asyncio.Semaphore(options.parallel)

    async def attempt(box: lamella.AsyncSandbox, command: str) -> float:
        async with turn:
            return await score_of(box, command, options)

    # However this block ends, it removes every sandbox that was not kept. After a SIGKILL the
    # expiry does.
    async with contextlib.AsyncExitStack() as stack:
        boxes = [
            await stack.enter_async_context(
                client.sandbox(
                    options.snapshot, memory=options.memory, network=False, expire=timedelta(days=1)
                )
            )
            for _ in commands
        ]
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(attempt(*one)) for one in zip(boxes, commands, strict=True)]
        scores = [task.result() for task in tasks]
        if min(scores) == math.inf:
            return False
        best = scores.index(min(scores))
        await client.label(boxes[best], {"score": f"{scores[best]:.15g}"})
        boxes[best].keep()
        print(f"kept\t{boxes[best].name}", flush=True)
        return True


async def until_interrupted(options: argparse.Namespace) -> bool:
    work = asyncio.create_task(keep_the_best(options))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        # Only once, so that an impatient user does not stop the cleaning up.
        asyncio.get_running_loop().add_signal_handler(
            number, lambda: work.cancelling() or work.cancel()
        )
    return await work


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("snapshot", help="what every sandbox starts as; an image will do too")
    add("--try", dest="commands", action="append", metavar="CMD", help="one for each sandbox")
    add("--score", default="cat /packed/* | wc -c", metavar="CMD", help="prints a number")
    add("--count", type=positive, default=20, help="of sandboxes, without --try")
    add("--parallel", type=positive, default=os.cpu_count() or 1, help="guests at a time")
    add("--memory", default="256M", help="of each guest")
    add("--timeout", type=positive, default=600, help="seconds for each command")
    options = parser.parse_args()
    try:
        trouble = None if asyncio.run(until_interrupted(options)) else "no command succeeded"
    except* asyncio.CancelledError:
        trouble = "interrupted"
    except* lamella.LamellaError as errors:
        trouble = str(errors.exceptions[0])
    if trouble:
        sys.exit(f"best_of: {trouble}")


if __name__ == "__main__":
    main()
