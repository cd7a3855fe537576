"""Guards: what a captured program depends on besides its inputs, derived from the Python that ran during capture.

During capture:

    bytecode      follows the operands of each instruction that runs
    calls         works out what a call reads, and `attributes` what `a.b` and `a[b]` do
    recorder      writes those reads into the `access_log`, with the old values
    native_code   refuses compiled code that may reach the clock, a file or state of its own

On each call:

    frame         the call's tensors, its host scalars and its guard key, which `flatten` collects
    policies      which values the flattener visits: those in the access log, kept as a `GuardSpec`
    cache         skips the flattening if nothing that it would visit has changed
"""
