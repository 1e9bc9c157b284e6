"""Runs the command line as `python -m fmzoo`."""

from fmzoo.cli import run

raise SystemExit(run())
