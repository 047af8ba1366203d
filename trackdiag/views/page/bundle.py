"""Vega's JavaScript, which a page embeds. Bundling it takes seconds, so the user's cache folder keeps it."""

from __future__ import annotations

import contextlib
import functools
import os
import uuid
from importlib import metadata

import platformdirs

from trackdiag.store.atomic import write_atomically


@functools.cache
def vega_bundle() -> str:
    file = platformdirs.user_cache_path("trackdiag") / f"vega-{metadata.version('vl-convert-python')}.js"
    with contextlib.suppress(OSError, ValueError):
        return file.read_bytes().decode()
    import vl_convert

    bundle = vl_convert.javascript_bundle()  # type: ignore[call-arg]
    with contextlib.suppress(OSError):
        file.parent.mkdir(parents=True, exist_ok=True)
        own = file.with_suffix(f".{uuid.uuid4().hex}")  # the jobs of a sweep may all be here at once
        write_atomically(own, lambda stream: stream.write(bundle.encode()))
        os.replace(own, file)
    return bundle
