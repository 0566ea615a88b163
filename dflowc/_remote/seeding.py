"""Gives each executor random numbers of its own.

The generators are the global ones of `random`, NumPy and torch, and the generator objects that UDFs hold. One
executor continues each generator from the driver's state, so that a seeded program gives what it gives on a
thread. Every other executor, and every restart, reseeds it from that state and its own identity. When the run ends,
the driver continues from where an executor stopped, so that the next run does not repeat this one.
"""

import functools
import pickle
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from dflowc._base.generators import generator_kind, is_generator
from dflowc._remote.import_hooks import loaded, when_imported

# A library's name for its global generator, or an object's position among those of one pickle.
Key = str | int
# The number of an executor's code within the run, its replica, and how often it has restarted.
Identity = tuple[int, int, int]

_GLOBAL_GENERATORS: dict[str, Callable[[Any], Any]] = {
    "random": lambda module: module._inst,
    "numpy.random": lambda module: module.mtrand._rand,
    "torch": lambda module: module.default_generator,
}
_DRAWS = "rand|normal|uniform|bernoulli|multinomial|poisson|dropout|distributions"


def _generators_behind(value: Any) -> Iterator[Any]:
    """The generators that a value is, holds, or draws from when it is called."""
    if type(value).__name__ in ("method", "builtin_function_or_method"):
        if re.search(_DRAWS, value.__name__) and value.__module__ == "torch":
            yield sys.modules["torch"].default_generator
        value = value.__self__
    if is_generator(value):
        yield value
    if str(type(value).__module__).startswith("numpy.random") and hasattr(value, "_bit_generator"):
        yield value._bit_generator


def _state_of(generator: Any) -> bytes:
    """A pickle of the state, which can be loaded without importing torch or `numpy.random`."""
    match generator_kind(generator):
        case "Random":
            state = generator.getstate()
        case "BitGenerator":
            state = generator.state
        case "RandomState":
            state = generator.get_state(legacy=False)
        case _:
            state = generator.initial_seed(), generator.get_state().numpy().tobytes()
    return pickle.dumps(state)


def _seed_torch(generator: Any, seed: int) -> None:
    torch = sys.modules["torch"]
    # The function also seeds the generators of accelerators.
    (torch if generator is torch.default_generator else generator).manual_seed(seed)


def _restore(generator: Any, pickled: bytes) -> None:
    state = pickle.loads(pickled)
    match generator_kind(generator):
        case "Random":
            generator.setstate(state)
        case "BitGenerator":
            generator.state = state
        case "RandomState":
            if type(generator._bit_generator).__name__ != state["bit_generator"]:
                generator.__init__(getattr(sys.modules["numpy.random"], state["bit_generator"])())
            generator.set_state(state)
        case _:
            torch = sys.modules["torch"]
            if generator.initial_seed() != state[0]:
                _seed_torch(generator, state[0])
            generator.set_state(torch.frombuffer(bytearray(state[1]), dtype=torch.uint8))


def _reseed(generator: Any, identity: Identity) -> None:
    """Derives a seed from the generator's state and `identity`. It works in place, since others refer to it."""
    import hashlib

    digest = hashlib.sha256(_state_of(generator) + repr(identity).encode()).digest()
    seed = int.from_bytes(digest[:16])
    match generator_kind(generator):
        case "Random":
            generator.seed(seed)
        case "BitGenerator":
            # This also replaces its SeedSequence, from which `spawn` makes generators.
            generator.__init__(seed)
        case "RandomState":
            generator.set_state(type(generator._bit_generator)(seed).state)
        case _:
            _seed_torch(generator, seed % 2**63)


class Seeds(NamedTuple):
    """How an executor is to seed its generators."""

    identity: Identity
    # The states of the driver's global generators.
    states: Mapping[str, bytes]
    # The generators that this executor continues from the driver's state. It reseeds the others.
    continued: frozenset[Key]


class GeneratorReport(NamedTuple):
    """What an executor reports when a node has closed: the states of the generators that it has drawn from."""

    identity: Identity
    states: Mapping[Key, bytes]


class DriverGenerators:
    """The driver's generators, as one run uses them. Its pickles of code are numbered as they are added."""

    def __init__(self) -> None:
        self._objects: list[dict[Key, Any]] = []
        self._global_states: list[dict[str, bytes]] = []
        self._continued: list[set[Key]] = []
        # By id: each generator with the state that the run found it in.
        self._initial: dict[int, tuple[Any, bytes]] = {}
        self._on_threads: dict[int, Any] = {}
        self._drawn: dict[Identity, Mapping[Key, bytes]] = {}

    def leave_to_threads(self, used: Iterable[Any]) -> None:
        """Reserves the generators behind `used`. An executor that continued one would repeat a thread's numbers."""
        self._on_threads = {id(each): each for value in used for each in _generators_behind(value)}

    def add(self, pickles: Sequence[tuple[Sequence[Any], Collection[str]]]) -> list[int]:
        """Takes each pickle's generator objects and the library names that its code uses, and gives its number."""
        modules = {name: module for name in _GLOBAL_GENERATORS if (module := loaded(name))}
        shared = {name: _GLOBAL_GENERATORS[name](module) for name, module in modules.items()}
        states = {name: _state_of(generator) for name, generator in shared.items()}
        numbers = list(range(len(self._objects), len(self._objects) + len(pickles)))
        heirs = {name: _likeliest_user(name, [names for _, names in pickles]) for name in shared}
        for at, (objects, _) in enumerate(pickles):
            generators: dict[Key, Any] = {**shared, **dict(enumerate(objects))}  # type: ignore[dict-item]
            continued = set()
            for key, generator in generators.items():
                if id(generator) not in self._initial and heirs.get(str(key), at) == at:
                    self._initial[id(generator)] = generator, _state_of(generator)
                    continued |= set() if id(generator) in self._on_threads else {key}
            self._objects.append(generators)
            self._global_states.append(states)
            self._continued.append(continued)
        return numbers

    def seeds(self, identity: Identity) -> Seeds:
        number, replica, restarts = identity
        continued = self._continued[number] if replica == restarts == 0 else ()
        return Seeds(identity, self._global_states[number], frozenset(continued))

    def note(self, drawn: GeneratorReport) -> None:
        self._drawn[drawn.identity] = drawn.states

    def catch_up(self) -> None:
        """Moves each generator to where the first executor that drew from it stopped, unless the driver has drawn."""
        for identity, states in sorted(self._drawn.copy().items()):
            for key, state in states.items():
                generator = self._objects[identity[0]][key]
                found = self._initial.pop(id(generator), None)
                if found and _state_of(generator) == found[1]:
                    _restore(generator, state)


def _likeliest_user(library: str, names_by_pickle: Sequence[Collection[str]]) -> int:
    """The first pickle whose code calls for the library's random numbers; failing that, the first that uses it."""
    for pattern in (rf"(?={re.escape(library)}\b).*({_DRAWS})", rf"{re.escape(library.partition('.')[0])}"):
        for at, names in enumerate(names_by_pickle):
            if any(re.match(pattern, name) for name in names):
                return at
    return 0


class ExecutorGenerators:
    """An executor's copies of the driver's generators, for one pickle of code."""

    def __init__(self, seeds: Seeds, objects: Sequence[Any], sets_globals: bool) -> None:
        self._seeds = seeds
        self._lock = threading.Lock()
        # Each generator with the state that it began in.
        self._initial: dict[Key, tuple[Any, bytes]] = {}
        self._begin(dict(enumerate(objects)))
        for name in seeds.states if sets_globals else ():
            when_imported(name, functools.partial(self._begin_global, name))

    def _begin_global(self, name: str, module: Any) -> None:
        _restore(generator := _GLOBAL_GENERATORS[name](module), self._seeds.states[name])
        self._begin({name: generator})

    def _begin(self, generators: Mapping[Key, Any]) -> None:
        for key in sorted(generators.keys() - self._seeds.continued):
            _reseed(generators[key], self._seeds.identity)
        self._initial |= {key: (each, _state_of(each)) for key, each in generators.items()}

    def reseed(self, generators: Sequence[Any]) -> None:
        """For generators that arrive later, with a class. Every executor gets a copy, so none may continue them."""
        for generator in generators:
            _reseed(generator, self._seeds.identity)

    def report(self, send: Callable[[GeneratorReport], None]) -> None:
        # The lock keeps an older report from overtaking a newer one.
        with self._lock:
            states = {key: (_state_of(each), first) for key, (each, first) in self._initial.copy().items()}
            if drawn := {key: now for key, (now, first) in states.items() if now != first}:
                send(GeneratorReport(self._seeds.identity, drawn))
