"""The `dflowc` command."""

from dflowc._cli.app import app, main
from dflowc._cli.replaying import replay
from dflowc._cli.testing import test

app.command()(test)
app.command()(replay)

__all__ = ["main"]
