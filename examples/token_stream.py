"""Streams tokens to asyncio callers as they are made. A caller that hangs up stops its generator.

python examples/token_stream.py
"""

import asyncio
import itertools
from collections.abc import Iterator

import dflowc as df

TEXT = "the runtime keeps order and loses nothing and says why and the compiler writes C++ for the runtime"


@df.pyflow(replicas=2)
class Bigrams:
    """Stands in for a language model: after each word comes one that followed it in the text."""

    def __init__(self, text: str) -> None:
        self.following: dict[str, list[str]] = {}
        for word, following in itertools.pairwise(text.split()):
            self.following.setdefault(word, []).append(following)

    def __call__(self, prompt: str) -> Iterator[str]:
        word = prompt.split()[-1]
        for step in itertools.count():
            choices = self.following[word]
            word = choices[step % len(choices)]
            yield word


@df.pyflow
def detokenize(token: str) -> str:
    return f" {token}"


@df.graph
def chat(prompt: df.Stream) -> df.Stream:
    return detokenize(Bigrams(TEXT)(prompt))


async def complete(run: df.Run, prompt: str, length: int) -> str:
    text = prompt
    async for token in run.stream(prompt):
        text += token.value
        if len(text.split()) >= length:
            break
    return text


async def main() -> None:
    async with chat.start() as run:
        print(*await asyncio.gather(complete(run, "the", 6), complete(run, "it says", 5)), sep="\n")


if __name__ == "__main__":
    asyncio.run(main())
