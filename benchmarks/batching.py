"""The semantic search example serving 32 concurrent callers, with and without df.Batch. It downloads the model."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _measure import at_least, timed

CALLERS = 32


def main() -> None:
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "semantic_search.py"))
    # Queries are short: the first 4 to 11 words of each passage.
    passages = example["read_passages"]()
    queries = [" ".join(text.split()[: 4 + index % 8]) for index, (_, text) in enumerate(passages * 3)]
    embed = example["embed"]
    with (
        ThreadPoolExecutor(CALLERS) as callers,
        embed.bind(batch=None).start() as alone,
        embed.start() as batched,
    ):
        timers = [
            timed(lambda run=run: list(callers.map(run, queries)), len(queries)) for run in (alone, batched)
        ]
        at_least(f"semantic search for {CALLERS} callers, batched", "without df.Batch", 1, *timers)


if __name__ == "__main__":
    main()
