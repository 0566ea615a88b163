"""A sequential interpreter: what each kind of node must give for one transaction, with no threads or queues.

A stream within one transaction is a dict from labels to values. WHOLE is the label of a message that no generator
made, and GAP the value of an item that was skipped.
"""

import dflowc as df

WHOLE, GAP = -1, df.SKIP


def values_of(stream):
    return [value for value in stream.values() if value is not GAP]


def interpret_join(first, second, rule, is_optional):
    labels = sorted({*first, *second} - {WHOLE}) or [WHOLE]
    pairs = {label: [each.get(label, each.get(WHOLE, GAP)) for each in (first, second)] for label in labels}
    results = {
        label: GAP if x is GAP or (y is GAP and not is_optional) else rule(x, None if y is GAP else y)
        for label, (x, y) in pairs.items()
    }
    return {label: value for label, value in results.items() if label != WHOLE or value is not GAP}


def interpret(kind, rule, inputs, is_flush_marker):
    """One node's output stream. A flush marker is a transaction that exists only to flush a window."""
    first = inputs[0]
    if kind in ("both", "either"):
        return interpret_join(*inputs, rule, kind == "either")
    if kind == "expand":
        items = (item for value in values_of(first) for item in rule.items(value))
        return dict(enumerate(item for item in items if item is not df.SKIP))
    if kind == "gather":
        total = GAP if is_flush_marker and not values_of(first) else rule(*values_of(first))
        return {} if total is GAP else {WHOLE: total}
    if kind == "merge":
        ordered = sorted(
            (label, port, value) for port, each in enumerate(inputs) for label, value in each.items()
        )
        return dict(enumerate(value for _, _, value in ordered if value is not GAP))
    results = {label: GAP if value is GAP else rule(value) for label, value in first.items()}
    return {label: value for label, value in results.items() if label != WHOLE or value is not GAP}


def interpret_window(transactions, size, rule):
    """A window, and then `rule` over it. Each transaction is a value, and whether it is a flush marker."""
    members = []
    for value, is_flush_marker in transactions:
        members += [] if value is df.SKIP else [value]
        if len(members) == size:
            yield rule(*members), is_flush_marker
            members = []
        else:
            yield df.SKIP, is_flush_marker
    if members:
        yield rule(*members), True
