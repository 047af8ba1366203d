"""A folder for a benchmark to work in, so that it leaves nothing behind and never sees the user's W&B login."""

import contextlib
import os
import tempfile


@contextlib.contextmanager
def scratch(**variables):
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name in [name for name in os.environ if name.startswith("WANDB_")]:
            del os.environ[name]
        os.environ.update({f"WANDB_{kind}_DIR": folder for kind in ("DATA", "CACHE", "CONFIG")})
        os.environ.update(NETRC=f"{folder}/netrc", WANDB_SILENT="true", WANDB_ERROR_REPORTING="false", **variables)
        yield folder
