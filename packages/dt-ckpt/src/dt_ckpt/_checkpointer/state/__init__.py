"""Turns the user's objects into values that can be stored, and back.

**A checkpoint holds what the run has changed. What the program builds belongs to the program.** The run begins at the
first ``resume()``. Eight words are enough to follow the code:

path
    The keys that lead to a value, such as ``("state", "trainer", "model")``.
handler
    Knows one kind of value: what it holds, how it is stored, and how it is filled. ``handlers/table.py`` lists them.
node
    One live value, as ``walk.py`` finds it. Numbers, text and tuples of them need none, so a list of a million
    tuples is a single node.
role
    What a value is to its holder. What the user has listed is stored whole, and an attribute only if it has changed.
built
    A node as it was when the run began; see ``built.py``. Its path then is the value's *origin*.
baseline
    The built value that a node is compared with: its own, or for an object that the run has made, the one of the same
    class that it has replaced.
record
    What a checkpoint says about a stored value, such as its origin, or that it holds only changes; see ``saved.py``.
match
    A stored value, together with the live object that is to take it.

A save walks over the state, compares each node with its baseline, and stores the difference (``collect.py``). A resume
makes three passes: it matches saved to live (``match.py``), has each handler check its match, and only then writes
(``restore.py``). Whatever a checkpoint does not mention is as it was built. So a new process has nothing to do for it,
and a rollback within a running job puts the built value back.
"""
