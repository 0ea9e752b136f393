"""The form in which a trainer is described."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from .programs import Programs

__all__ = ["Trainer"]


@dataclass(frozen=True, eq=False)
class Trainer:
    """What is known of a trainer without importing it. Modules are given by name, so that they load only when needed."""

    name: str
    """For messages, and for the header of a record."""
    package: str | None = None
    """The package of its training code, whose variables may hold a leak."""
    adapters: Mapping[str, str] = field(default_factory=dict)
    """The first import of a key loads its value: a module under `integrations` with a function `install(runtime)`."""
    dry_runs: Mapping[str, str] = field(default_factory=dict)
    """The same, in a dry run. Each value is a module with a list `PATCHES`."""
    sample_names: str | None = None
    """A module under `integrations` that names the samples of its data sets. See `shared.samples.Names`."""
    guarded_modules: tuple[str, ...] = ()
    """Only a real run of it imports these. `run` tells a script that imports none that no guard covered it."""
    frontend: str | None = None
    """A module under `trainers` that reads its configs for `scan`. See `scan.frontends.Frontend`."""
    folder_frontend: str | None = None
    """A module under `trainers` that gives its heaviest model, for data with no config. See `scan.frontends.folder`."""
    deployed_frontend: str | None = None
    """A module under `trainers` that gives the models of `scan --model`. See `scan.frontends.deployed`."""
    programs: Programs = field(default_factory=Programs)
    """How `diagnose` knows its failures and words their fixes."""
    paddlex_runner: str | None = None
    """The package of PaddleX's code that starts this trainer, if the guards cover it there."""
    takes_callback: bool = False
    """Its loops are functions, which `MemSafeCallback().attach(name)` watches. See `shared.trainer_loops`."""
