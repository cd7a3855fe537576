"""Changes a library's settings for the length of one call into it."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """Gives an object or a module other attributes, and then its own again."""
    own = vars(owner)
    before = {name: own[name] for name in values if name in own}
    own.update(values)
    try:
        yield
    finally:
        for name in values:
            own.pop(name, None)
        own.update(before)
