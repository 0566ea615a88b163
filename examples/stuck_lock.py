"""A pipeline that stops, because one node waits for a lock that nobody will release."""

import threading

import dflowc as df

cache_lock = threading.Lock()


@df.pyflow
def parse(line: str) -> str:
    return line.strip()


@df.pyflow
def enrich(name: str) -> int:
    cache_lock.acquire()
    if not name:
        return 0  # the bug: the lock is still held
    cache_lock.release()
    return len(name)


@df.pyflow
def label(name: str, size: int) -> str:
    return f"{name}: {size}"


@df.graph
def names(line: df.Stream) -> df.Stream:
    name = parse(line)
    return label(name, enrich(name))


if __name__ == "__main__":
    with names.start() as run:
        futures = [run.submit(line) for line in ["ada", "grace", " ", *["edsger"] * 97]]
        try:
            for future in futures:
                future.result(timeout=1.5)
        except TimeoutError:
            print(run.explain())
            cache_lock.release()
