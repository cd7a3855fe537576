"""Graph breaks: what cannot be captured as a whole runs in Python, around compiled pieces.

A piece is a module's call or an optimizer's step. One that cannot be captured runs in Python in turn, and its children
are the pieces. On one device each piece runs at once, and the ops between them run eagerly. Where state is split, all
of them are deferred, as in a prepared loop.
"""
