"""Makes any name safe to store or show. An ordinary name is left as it is, and two names never become one."""

from __future__ import annotations

import collections
import functools
import hashlib
import re
from collections.abc import Iterable

LONGEST = 256
# Control characters, line separators, changes of writing direction, lone surrogates, and the two that XML forbids.
UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SURROGATE = re.compile(r"[\ud800-\udfff]")


def storable(text: str) -> str:
    r"""`text` as valid Unicode. Python reads each byte of a file name that is not UTF-8 as a lone surrogate.

    Each character is replaced on its own, so a module's name stays a part of its parameters' names and of its keys.

    >>> ascii(storable("caf\udce9.weight"))
    "'caf\\ufffddce9.weight'"
    """
    return text if text.isascii() else _SURROGATE.sub(lambda m: f"\N{REPLACEMENT CHARACTER}{ord(m[0]):x}", text)


def escaped(text: str) -> str:
    r"""`text` on one line, with each unsafe character written as Python would.

    >>> print(escaped("size\x0bcm\n"))
    size\x0bcm\n
    """
    return UNSAFE.sub(lambda m: m[0].encode("unicode_escape").decode(), text)


def shortened(text: str, most: int = LONGEST) -> str:
    """`text` in at most `most` characters. Both ends are kept, since that is where names differ.

    >>> shortened("blocks.11.attention.weight", 15)
    'blocks.….weight'
    """
    half = (most - 1) // 2
    return text if len(text) <= most else f"{text[:half]}…{text[-half:]}"


def fingerprint(name: str) -> str:
    """Six characters that tell `name` from another which was changed to look the same."""
    return hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:6]


@functools.lru_cache(maxsize=4096)
def label(name: str) -> str:
    r"""`name` for a chart, a table or a sentence. If it had to be changed, it ends in its fingerprint.

    >>> print(label("blocks.0"), label("cat\n"))
    blocks.0 cat\n-175cc6
    """
    safe = shortened(escaped(name))
    return name if safe == name else f"{shortened(safe, LONGEST - 7)}-{fingerprint(name)}"


def told_apart(names: Iterable[str]) -> list[str]:
    """For a chart, which would merge the rows that share a name.

    >>> told_apart(["the", "cat", "the"])
    ['the', 'cat', 'the (2)']
    """
    seen: collections.Counter[str] = collections.Counter()
    result: dict[str, None] = {}
    for name in names:
        own = name
        while own in result:
            seen[name] += 1
            own = f"{name} ({seen[name] + 1})"
        result[own] = None
    return list(result)
