"""Deferred execution: Python runs now, and the tensors' values are computed later, by one program for many calls.

A module's call, its backward pass, an optimizer's step and any op on their results each become a `Task`: a captured
program, with `Future`s for its inputs and outputs. The caller gets `DeferredTensor`s, on which PyTorch's own autograd
works. When a value is needed, the queued tasks are linked into one program, which is planned and run like any other.
"""
