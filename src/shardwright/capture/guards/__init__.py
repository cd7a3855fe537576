"""What a captured program depends on besides its inputs, derived from the Python that ran while it was captured.

bytecode   follows the operands of each instruction that runs
observer   says what a call reads, `lookup` what an attribute or an item does, and `reader` writes both down
journal    has the containers, keys and values that were read, as they were before
outside    tells the functions that reach past Python's objects: the clock, files, extensions
reads      says which of those a `Frame` visits, and keeps that as a script for later calls
cache      spares a later call the walk, if nothing that it would visit has changed
"""
