"""A sequential interpreter: what a graph must give, worked out with no threads or queues.

The first half is about one transaction, whose results no `order` changes. The second is about sequences of transactions.
Where timing decides, a function gives or checks the set of allowed outcomes.
"""

import collections
from dataclasses import dataclass, replace

import dflowc as df

# The value of an item that was skipped, and of a transaction that failed.
GAP, FAILED = df.SKIP, "runtime.udf_failed"
# The path of a message that no generator made.
WHOLE = ()


@dataclass
class Messages:
    """What one stream carries in one transaction.

    `lineage` names the generators above the stream, outermost first. `values` maps each message's path to its value.
    A path has a (generator, label) for each of the message's ancestors, and then one for itself.
    """

    lineage: tuple
    values: dict

    def present(self):
        return [value for value in self.values.values() if value is not GAP]

    def by_label(self):
        return {path[-1][1] if path else -1: value for path, value in self.values.items()}

    def at(self, path):
        """The message at `path`, or its ancestor in this stream."""
        prefixes = (path[:length] for length in range(len(path) + 1))
        return next((self.values[prefix] for prefix in prefixes if prefix in self.values), GAP)


def whole(value):
    return Messages((), {} if value is GAP else {WHOLE: value})


def are_related(first, second):
    """Whether one of two lineages continues the other."""
    return first[: len(second)] == second[: len(first)]


def pair_up(name, first, second):
    """The lineage of a join's output, and the two arguments at each of its paths."""
    if are_related(first.lineage, second.lineage):
        paths = {*first.values, *second.values}
        parents = {path[:length] for path in paths for length in range(len(path))}
        pairs = {path: (first.at(path), second.at(path)) for path in sorted(paths - parents)}
        return max(first.lineage, second.lineage, key=len), pairs
    sides = first.by_label(), second.by_label()
    labels = sorted({*sides[0], *sides[1]} - {-1}) or [-1]
    return (name,), {
        ((name, label),) if label >= 0 else WHOLE: [side.get(label, side.get(-1, GAP)) for side in sides]
        for label in labels
    }


def interpret(name, kind, rule, inputs, is_flush_marker=False):
    """The `Messages` that one node gives. A flush marker is a transaction that exists only to flush a window."""
    first = inputs[0]
    if kind == "expand":
        items = (
            (path, item)
            for path, value in first.values.items()
            if value is not GAP
            for item in rule.items(value)
        )
        children = {(*path, (name, label)): item for label, (path, item) in enumerate(items)}
        return Messages((*first.lineage, name), children)
    if kind == "gather":
        return whole(GAP if is_flush_marker and not first.present() else rule(*first.present()))
    if kind == "merge":
        ordered = sorted(
            (label, port, value)
            for port, each in enumerate(inputs)
            for label, value in each.by_label().items()
            if value is not GAP
        )
        return Messages((name,), {((name, label),): value for label, (_, _, value) in enumerate(ordered)})
    if kind in ("both", "either"):
        lineage, pairs = pair_up(name, *inputs)
        results = {
            path: GAP if x is GAP or (y is GAP and kind == "both") else rule(x, None if y is GAP else y)
            for path, (x, y) in pairs.items()
        }
    else:
        lineage = first.lineage
        results = {path: GAP if value is GAP else rule(value) for path, value in first.values.items()}
    # Only a message that has a label of its own leaves a gap.
    return Messages(
        lineage,
        {
            path: value
            for path, value in results.items()
            if value is not GAP or (path and path[-1][0] == lineage[-1])
        },
    )


@dataclass(frozen=True)
class Transaction:
    """One transaction's value on one stream. `flushes` says that it has the flag EOS or SEG, and `ends` EOS."""

    value: object
    stream_id: object = 0
    flushes: bool = False
    is_flush_marker: bool = False
    ends: bool = False

    @property
    def has_value(self):
        return self.value is not GAP and self.value is not FAILED


def interpret_calls(transactions, function):
    """`function` of each transaction that has not failed. It fails one by raising ValueError."""
    for transaction in transactions:
        try:
            yield replace(transaction, value=FAILED if transaction.value is FAILED else function(transaction))
        except ValueError:
            yield replace(transaction, value=FAILED)


def interpret_window(transactions, size, rule):
    """A window for each stream id, and then `rule` over it."""
    windows = collections.defaultdict(list)
    for transaction in transactions:
        members = windows[transaction.stream_id]
        members += [transaction.value] * transaction.has_value
        if len(members) == size or (members and transaction.flushes):
            yield replace(transaction, value=rule(*windows.pop(transaction.stream_id)))
        else:
            yield replace(transaction, value=FAILED if transaction.value is FAILED else GAP)
    for stream_id, members in windows.items():
        if members:
            yield Transaction(rule(*members), stream_id, is_flush_marker=True)


def interpret_objects(transactions, function):
    """As `interpret_calls`, with a list for each stream id as `function`'s second argument. EOS ends that list.

    Returns the transactions, and a (stream id, list) for each list that is not empty, in the order of their ends.
    """
    objects, closed, results = collections.defaultdict(list), [], []
    for transaction in transactions:
        results += interpret_calls([transaction], lambda each: function(each, objects[each.stream_id]))
        if transaction.ends:
            closed.append((transaction.stream_id, objects.pop(transaction.stream_id, [])))
    return results, [each for each in (*closed, *objects.items()) if each[1]]


def interpret_sources(rule, *sources):
    """A join of sources. Each is a list of what it yields, and a gap uses up an id."""
    return [
        GAP if any(value is GAP for value in values) else rule(*values)
        for values in zip(*sources, strict=False)
    ]


def in_promised_order(order, results):
    """Sorts (stream id, value) pairs so that two lists are equal if they differ only as `order` allows."""
    if order == "run":
        return list(results)
    return sorted(results, key=lambda each: (str(each[0]), each[1] if order == "none" else 0))


def allowed_outcomes(expected, *, overflow, max_waiting, has_timeout, is_stream_cancelled):
    """What the caller of one transaction may get: its value or its failure, or the code of a way to end early."""
    early_ends = {
        "runtime.dropped": overflow != "block",
        "runtime.overloaded": max_waiting is not None,
        "runtime.timeout": has_timeout,
        "runtime.cancelled": is_stream_cancelled,
    }
    return [expected, *(code for code, is_possible in early_ends.items() if is_possible)]


def interpret_interruptions(transactions, interrupts):
    """The indices of the transactions that a later one of their stream cancels, if none can finish before that."""
    last = {each.stream_id: index for index, each in enumerate(transactions) if interrupts(each)}
    return {index for index, each in enumerate(transactions) if index < last.get(each.stream_id, 0)}


def count_given_up(expected, received, drop):
    """How many of one transaction's pairs a `df.Align` gave up. Fails if no timing could have given `received`."""
    if drop:
        remaining = iter(expected)
        assert all(each in remaining for each in received), (expected, received)
        return len(expected) - len(received)
    for (x, y), each in zip(expected, received, strict=True):
        assert each in [(x, y), (x, None), (None, y)], (expected, received)
    return sum(None in each for each in received)
